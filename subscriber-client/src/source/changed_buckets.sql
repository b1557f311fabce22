-- Follows published_tables.sql. $3 has the sum of the known digests in each bucket of OIDs.
SELECT place - 1 AS bucket, coalesce(digests, '[]') AS digests
FROM unnest($3::numeric[]) WITH ORDINALITY AS known (combined, place)
LEFT JOIN (
    SELECT oid::int8 % cardinality($3::numeric[]) + 1 AS place, sum(digest) AS combined,
        json_agg(json_build_array(oid::int8, digest)) AS digests
    FROM digested GROUP BY 1
) AS present USING (place)
WHERE coalesce(present.combined, 0) <> known.combined
