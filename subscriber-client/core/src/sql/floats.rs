//! Comparing values that hold floats, with a source before 12. It prints 0.1 as 0.100000000000000006, and no setting
//! makes a later server do the same. So both servers take such a value apart, and give each float's bits.

use crate::model::sql;

/// Their text has nothing but brackets, commas and numbers of double precision.
const OF_COORDINATES: [&str; 8] =
    ["point", "line", "lseg", "box", "path", "polygon", "circle", "extension/cube"];

/// An expression whose text is the same for equal values of a type with these parts, and only for those. `None` if
/// the type holds no float.
pub fn with_floats_as_bits(value: &str, parts: &[String]) -> Option<String> {
    convert(value, &mut parts.iter().map(String::as_str))
}

/// It takes the parts of one type from `parts`, in which each part comes before its own.
fn convert<'a>(value: &str, parts: &mut impl Iterator<Item = &'a str>) -> Option<String> {
    let whole = match parts.next()? {
        name @ ("float4" | "float8") => return Some(bits(value, name)),
        name if OF_COORDINATES.contains(&name) => {
            const NUMBER: &str = "'[^][(){}<>, ]+'::text";
            format!(
                "pg_catalog.regexp_replace({value}::text, {NUMBER}, ''::text, 'g'::text), \
                 ARRAY(SELECT {} FROM pg_catalog.regexp_matches({value}::text, {NUMBER}, 'g'::text) AS hit)",
                bits("hit[1]::float8", "float8")
            )
        }
        "array" => format!(
            "pg_catalog.array_dims({value}), ARRAY(SELECT {} FROM (SELECT pg_catalog.unnest({value})) AS elements (element))",
            convert("element", parts)?
        ),
        "range" => format!(
            "pg_catalog.isempty({value}), pg_catalog.lower_inc({value}), pg_catalog.upper_inc({value}), \
             ARRAY(SELECT {} FROM (VALUES (pg_catalog.lower({value})), (pg_catalog.upper({value}))) AS bounds (bound))",
            convert("bound", parts)?
        ),
        name => {
            let count: usize = name.strip_prefix("record/")?.parse().ok()?;
            let names: Vec<String> = (0..count).map(|number| format!("field_{number}")).collect();
            let converted: Vec<Option<String>> =
                names.iter().map(|name| convert(name, parts)).collect();
            converted.iter().flatten().next()?;
            let fields =
                converted.iter().zip(&names).map(|(own, name)| own.as_ref().unwrap_or(name));
            format!(
                "(SELECT ROW({})::text FROM (SELECT ({value}).*) AS fields ({}))",
                sql::list(fields),
                sql::list(&names)
            )
        }
    };
    Some(format!("ROW(pg_catalog.num_nulls({value}), {whole})::text"))
}

/// A NaN crosses as text, and so loses the bits in which it differs from other NaNs.
fn bits(value: &str, name: &str) -> String {
    format!(
        "(CASE {value}::{name} WHEN 'NaN'::{name} THEN 'NaN' ELSE pg_catalog.encode(pg_catalog.{name}send({value}), 'hex'::text) END)"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_float_of_a_type_is_found_and_no_other_part_is_touched() {
        for (parts, expected) in [
            ("text", None),
            ("array record/2 int4 array text", None),
            ("float4", Some("float4send(v)")),
            ("array float8", Some("float8send(element)")),
            ("range float8", Some("float8send(bound)")),
            (
                "record/3 array text record/1 int4 float4",
                Some("field_0, field_1, (CASE field_2::float4"),
            ),
            ("circle", Some("float8send(hit[1]::float8)")),
        ] {
            let parts: Vec<String> = parts.split(' ').map(str::to_owned).collect();
            let converted = with_floats_as_bits("v", &parts);
            assert_eq!(converted.is_some(), expected.is_some(), "{parts:?}");
            assert!(
                converted.unwrap_or_default().contains(expected.unwrap_or_default()),
                "{parts:?}"
            );
        }
    }
}
