//! Bringing the target's large objects in step, each with its OID, owner, grants and comment.
//!
//! An object's version is a digest of the transaction ids on its pages, so finding what has changed reads no content.
//! A role that may not see the pages has to digest the contents instead. The target records the version that it has.

use std::collections::BTreeMap;

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::options::{LeftBehind, SchemaOptions, SubscriptionOptions};
use serde::Deserialize;

use crate::pg::{Begin, Connection, Transaction};
use crate::store::large_objects as records;

/// It is prime, because OIDs come in strides.
const BUCKETS: u32 = 4093;
/// The versions of no more objects than this are in memory at once.
const OBJECTS_PER_ROUND: u64 = 500_000;
/// A transaction has room for the locks of only so many objects.
const OBJECTS_PER_TRANSACTION: usize = 500;
const PIECE_BYTES: u64 = 1 << 20;
const UNANSWERED_BYTES: usize = 4 << 20;

/// What follows FROM for the `size` of the object `m`. 262144 opens it for reading. It is one subquery, or the
/// planner would keep the size that it has found for a descriptor, whose number every object gets in turn.
const SIZE: &str = "LATERAL (SELECT lo_lseek64(fd, 0, 2) + lo_close(fd) AS size \
    FROM (SELECT lo_open(m.oid, 262144) AS fd OFFSET 0) AS opened OFFSET 0) AS measured";

/// The number of objects in a bucket, and a digest of their versions.
type Sums = BTreeMap<u32, (u64, i64)>;

#[derive(Deserialize, PartialEq)]
struct LargeObject {
    id: u32,
    size: u64,
    content: Option<String>,
    properties: String,
}

/// A query for a digest of the content of the object `m`.
fn content() -> String {
    format!(
        "SELECT md5(string_agg(md5(lo_get(m.oid, at, {PIECE_BYTES})), '' ORDER BY at)) FROM generate_series(0, size, {PIECE_BYTES}) AS at"
    )
}

/// Combines the `version`s of some rows. Their order and their grouping do not change it.
const COMBINED: &str = "mod(sum(version & 4611686018427387903), 4611686018427387904)::int8";

/// A query for rows whose `version`s, `COMBINED`, give that of the object `id`. Each object has one row with `objects` 1.
fn parts_of_versions(source: &mut Connection) -> Result<String> {
    let data = match source.holds("has_table_privilege('pg_largeobject', 'SELECT')")? {
        true => "SELECT loid, 0, hashtextextended(xmin::text, loid::int8 << 32 | pageno) FROM pg_largeobject".to_owned(),
        false => format!(
            "SELECT m.oid, 0, hashtextextended(({}), m.oid::int8) FROM pg_largeobject_metadata m, {SIZE}",
            content()
        ),
    };
    Ok(source.capabilities().spell(&format!(
        "SELECT oid AS id, 1 AS objects, hashtextextended(xmin::text, -oid::int8) AS version FROM pg_largeobject_metadata UNION ALL {data} \
         UNION ALL SELECT objoid, 0, hashtextextended(description, objoid::int8) FROM pg_description WHERE classoid = 'pg_largeobject'::regclass"
    )))
}

fn recorded_parts(slot: &str) -> String {
    format!("SELECT 1 AS objects, * FROM ({}) AS recorded", records::versions(slot))
}

/// Runs a query on each server at the same time.
fn on_both<T: serde::de::DeserializeOwned>(
    query: impl Fn(&str) -> String,
    [of_source, of_target]: &[String; 2],
    source: &mut Connection,
    target: &mut Connection,
) -> Result<[Vec<T>; 2]> {
    source.start(&bind!(query(of_source)).column_as_json().text)?;
    let present = target.column(&query(of_target));
    let wanted = source.replies().map_err(|error| explain(error, source))?;
    Ok([wanted.last().ok_or_else(|| Error::unexpected("too few results"))?.json()?, present?])
}

fn explain(error: Error, source: &Connection) -> Error {
    let fix = format!(
        "on the source, grant the owners of the large objects to role {}, or give --leave-behind large-objects",
        source.user()
    );
    error.hint_for(SqlState::INSUFFICIENT_PRIVILEGE, fix)
}

/// The buckets that differ, or all, in groups that are small enough for one round.
fn buckets_to_read(
    parts: &[String; 2],
    takes_all: bool,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<Vec<Vec<u32>>> {
    let query = |parts: &str| {
        format!(
            "SELECT json_build_array(id::int8 % {BUCKETS}, json_build_array(sum(objects), {COMBINED})) \
             FROM ({parts}) AS parts GROUP BY id::int8 % {BUCKETS}"
        )
    };
    let [wanted, present]: [Sums; 2] = on_both(query, parts, source, target)?.map(Sums::from_iter);
    let mut rounds: Vec<Vec<u32>> = Vec::new();
    let mut room = 0;
    for bucket in 0..BUCKETS {
        let both = [wanted.get(&bucket), present.get(&bucket)];
        let Some(&(objects, _)) = both.into_iter().flatten().max() else { continue };
        if both[0] == both[1] && !takes_all {
            continue;
        }
        if objects > room {
            rounds.push(Vec::new());
            room = OBJECTS_PER_ROUND;
        }
        room = room.saturating_sub(objects);
        rounds.last_mut().into_iter().for_each(|round| round.push(bucket));
    }
    Ok(rounds)
}

/// The versions of the objects in these buckets: the source's, and those that the target has.
fn versions_in(
    buckets: &[u32],
    parts: &[String; 2],
    source: &mut Connection,
    target: &mut Connection,
) -> Result<[BTreeMap<u32, i64>; 2]> {
    let buckets = pgmi_core::model::sql::list(buckets);
    let query = |parts: &str| {
        format!(
            "SELECT json_build_array(id::int8, {COMBINED}) FROM ({parts}) AS parts \
             WHERE id::int8 % {BUCKETS} = ANY ('{{{buckets}}}'::int8[]) GROUP BY id"
        )
    };
    Ok(on_both(query, parts, source, target)?.map(BTreeMap::from_iter))
}

/// `creator` is pgmi's role on the target.
fn describe(
    (ids, with_content): (&[u32], &[u32]),
    (creator, options): (&str, SchemaOptions),
    server: &mut Connection,
) -> Result<BTreeMap<u32, LargeObject>> {
    let query = format!(include_str!("large_objects.sql"), content = content(), size = SIZE);
    let found: Vec<LargeObject> = server.select(bind!(
        query,
        ids,
        with_content,
        creator,
        !options.no_owner,
        !options.no_acl
    ))?;
    Ok(found.into_iter().map(|object| (object.id, object)).collect())
}

fn creator(target: &mut Connection) -> Result<String> {
    target.query("SELECT current_user")?.get(0)
}

/// Whether the source has written to a large object since it was copied.
pub fn is_behind(slot: &str, source: &mut Connection, target: &mut Connection) -> Result<bool> {
    let parts = [parts_of_versions(source)?, recorded_parts(slot)];
    Ok(!buckets_to_read(&parts, false, source, target)?.is_empty())
}

/// Compares the contents, and changes nothing. Returns how many objects are equal, how many differ although the target
/// has recorded the source's version, and how many are still to be copied.
pub fn count_wrong(
    (slot, options): (&str, &SubscriptionOptions),
    source: &mut Connection,
    target: &mut Connection,
) -> Result<[usize; 3]> {
    let source = &mut *source.begin_read_only()?;
    let target = &mut *target.begin_read_only()?;
    let parts = [parts_of_versions(source)?, recorded_parts(slot)];
    let how = (&creator(target)?[..], options.schema);
    let [mut equal, mut wrong, mut late] = [0; 3];
    for buckets in buckets_to_read(&parts, true, source, target)? {
        let [wanted, recorded] = versions_in(&buckets, &parts, source, target)?;
        let is_current = |id: &u32| wanted.get(id) == recorded.get(id);
        let current: Vec<u32> = wanted.keys().copied().filter(is_current).collect();
        late += wanted.len() - current.len();
        for ids in current.chunks(OBJECTS_PER_TRANSACTION) {
            let there = describe((ids, ids), how, source)?;
            let here = describe((ids, ids), how, target)?;
            let differing = ids.iter().filter(|id| there.get(id) != here.get(id)).count();
            wrong += differing;
            equal += ids.len() - differing;
        }
    }
    Ok([equal, wrong, late])
}

pub(super) struct ObjectCopier<'a> {
    pub slot: &'a str,
    pub options: &'a SubscriptionOptions,
    pub is_throttled: bool,
}

impl ObjectCopier<'_> {
    /// Returns how many objects it has written or deleted. With `compares_all`, it trusts no recorded version.
    pub fn bring_in_step(
        &self,
        compares_all: bool,
        source: &mut Connection,
        target: &mut Connection,
    ) -> Result<usize> {
        if self.options.takes_back(LeftBehind::LargeObjects) {
            records::adopt_all(target, self.slot)?;
        }
        let parts = [parts_of_versions(source)?, recorded_parts(self.slot)];
        let mut written = 0;
        for buckets in buckets_to_read(&parts, compares_all, source, target)? {
            let [wanted, recorded] = versions_in(&buckets, &parts, source, target)?;
            let changed =
                wanted.keys().filter(|id| compares_all || wanted.get(id) != recorded.get(id));
            let deleted = recorded.keys().filter(|id| !wanted.contains_key(id));
            let stale: Vec<u32> = changed.chain(deleted).copied().collect();
            for ids in stale.chunks(OBJECTS_PER_TRANSACTION) {
                written += self.copy(ids, [&wanted, &recorded], source, target)?;
            }
        }
        Ok(written)
    }

    /// An object may be newer than the version that is recorded with it. The next step then looks at it again.
    fn copy(
        &self,
        ids: &[u32],
        [versions, recorded]: [&BTreeMap<u32, i64>; 2],
        source: &mut Connection,
        target: &mut Connection,
    ) -> Result<usize> {
        let mut source = source.begin_read_only()?;
        let mut target = target.begin()?;
        let how = (&creator(&mut target)?[..], self.options.schema);
        let present = describe((ids, ids), how, &mut target)?;
        if let Some(id) = present.keys().find(|id| !recorded.contains_key(id)) {
            return Err(Error::stop(
                format!(
                    "the target has a large object {id} that pgmi did not write, and the source has one with that OID too"
                ),
                "give the target's another OID, or give --leave-behind large-objects",
            ));
        }
        let to_compare: Vec<u32> = present.keys().copied().collect();
        let mut wanted = describe((ids, &to_compare), how, &mut source)
            .map_err(|error| explain(error, &source))?;
        let kept: Vec<(u32, i64)> =
            wanted.keys().map(|id| (*id, versions.get(id).copied().unwrap_or(0))).collect();
        let mut outdated = to_compare;
        outdated.retain(|id| wanted.get(id) != present.get(id));
        wanted.retain(|id, object| present.get(id) != Some(object));

        target
            .execute(bind!("SELECT count(lo_unlink(id)) FROM unnest($1::oid[]) AS id", outdated))?;
        if !wanted.is_empty() {
            self.write(&wanted, &mut source, &mut target)?;
            set_properties(&wanted, how, &mut target)?;
        }
        records::record(&mut target, self.slot, ids, &kept)?;
        target.commit()?;
        Ok(wanted.len() + outdated.iter().filter(|id| !wanted.contains_key(id)).count())
    }

    fn write(
        &self,
        objects: &BTreeMap<u32, LargeObject>,
        source: &mut Connection,
        target: &mut Connection,
    ) -> Result<()> {
        const PARAMETER_TYPES: [u32; 3] = [26, 20, 17];
        let sizes = pgmi_core::model::sql::list(
            objects.values().map(|own| format!("({}::oid, {}::int8)", own.id, own.size)),
        );
        source.run(&format!(
            "COPY (SELECT oidsend(id) || int8send(at) || lo_get(id, at, {PIECE_BYTES}) \
             FROM (VALUES {sizes}) AS objects (id, size), generate_series(0, size, {PIECE_BYTES}) AS at) TO STDOUT (FORMAT binary)"
        ))?;
        let put = "SELECT CASE $2 WHEN 0 THEN lo_from_bytea($1, $3)::text ELSE lo_put($1, $2, $3)::text END";
        target.queue_prepare(c"", put, &PARAMETER_TYPES)?;
        let throttle = self.is_throttled.then(|| source.throttle().clone());
        let interrupt = source.interrupt().clone();
        let mut unanswered = 0;
        source.read_copy_rows(|row| {
            // The row's one value follows its count of fields and its length.
            let fields = row.get(6..).and_then(|value| value.split_at_checked(4));
            let fields = fields.and_then(|(id, rest)| Some((id, rest.split_at_checked(8)?)));
            let (id, (at, piece)) = fields.ok_or_else(|| Error::unexpected("a short row"))?;
            target.queue(c"", &[Some(id), Some(at), Some(piece)], true)?;
            throttle.iter().try_for_each(|own| own.take(piece.len() as u64, &interrupt))?;
            unanswered += piece.len();
            if unanswered > UNANSWERED_BYTES {
                unanswered = 0;
                target.sync()?;
            }
            Ok(())
        })?;
        source.replies()?;
        target.sync().map(drop)
    }
}

/// Gives new objects the source's owners, grants and comments, and checks that they have them.
fn set_properties(
    objects: &BTreeMap<u32, LargeObject>,
    how: (&str, SchemaOptions),
    target: &mut Transaction,
) -> Result<()> {
    let ids: Vec<u32> = objects.keys().copied().collect();
    let of_default_privileges: Vec<String> = target.column(bind!(
        "SELECT DISTINCT format('REVOKE ALL ON LARGE OBJECT %s FROM %s;', oid, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')) \
         FROM pg_largeobject_metadata, aclexplode(nullif(lomacl, '{}')) WHERE oid = ANY ($1) AND grantee <> lomowner",
        ids
    ))?;
    let statements =
        of_default_privileges.iter().chain(objects.values().map(|own| &own.properties));
    target.execute(&statements.map(String::as_str).collect::<String>())?;
    let written = describe((&ids, &[]), how, target)?;
    let is_like = |own: &LargeObject| {
        written
            .get(&own.id)
            .is_some_and(|twin| twin.size == own.size && twin.properties == own.properties)
    };
    match objects.values().find(|own| !is_like(own)) {
        Some(own) => Err(Error::fatal(format!(
            "large object {} has another size, owner or grants after its copy",
            own.id
        ))),
        None => Ok(()),
    }
}
