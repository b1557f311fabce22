//! The tables that the publications send now. After the first reading, only the descriptions of
//! tables that have changed cross the link.

use std::sync::Arc;

use pgmi_core::bind;
use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::exclusions::Exclusions;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::SubscriptionOptions;
use pgmi_core::model::query::Query;
use pgmi_core::model::settings::INDEX_SCANS_ONLY;
use pgmi_core::model::sql;
use pgmi_core::model::types::{self, Types};
use pgmi_wire::internal::{STATE_SCHEMA, STATE_TABLES};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Deserialize;

use super::description::{Described, SourceTable};
use super::publication_names::{as_in_sql, as_typed, check_exist, fix_for_missing};
use super::replica_identity::IS_IDENTITY_INDEX;
use crate::pg::{Begin, Connection, Reply};

/// Tables are compared in this many groups. It is prime, because OIDs come in strides.
const BUCKETS: usize = 127;
const PUBLICATIONS: &str =
    "SELECT coalesce(json_agg(pubname ORDER BY pubname), '[]') FROM pg_publication";
/// Whether the row `c` of `pg_class` is partitioned by the hash of an enum, which is that of its OID.
pub const HASHES_ENUM: &str = "(c.relkind = 'p' AND EXISTS ( \
    SELECT FROM pg_partitioned_table JOIN pg_opclass o ON o.oid = ANY (partclass) \
    WHERE partrelid = c.oid AND partstrat = 'h' AND opcintype = 'anyenum'::regtype OFFSET 0))";

#[derive(Debug, Clone)]
pub struct PublishedTables {
    pub publications: Vec<String>,
    enum_hash_via_root: bool,
    exclusions: Exclusions,
    /// In the order of their names.
    pub tables: Vec<Arc<SourceTable>>,
    pub types: Types,
}

#[derive(Deserialize)]
struct ChangedBucket {
    bucket: usize,
    digests: Vec<(SourceOid, i64)>,
}

impl PublishedTables {
    /// Reads them in one round trip. Each of the options' publications is a list of names as in SQL, or
    /// else one publication's exact name.
    pub fn read(source: &mut Connection, options: &SubscriptionOptions) -> Result<Self> {
        let replies = source.run_all(Self::request(source.capabilities(), options))?;
        Self::resolve(source, options, &replies)
    }

    fn empty(options: &SubscriptionOptions) -> Self {
        Self {
            publications: as_in_sql(&options.publications),
            enum_hash_via_root: options.enum_hash_via_root,
            exclusions: options.exclusions.clone(),
            tables: Vec::new(),
            types: Types::default(),
        }
    }

    /// The publications that `arguments` name, unless one of them is an exact name.
    pub fn likely_names(arguments: &[String]) -> Vec<String> {
        as_in_sql(arguments)
    }

    /// The first half of `read`, for a caller who sends it along with other statements.
    pub fn request(source: Capabilities, options: &SubscriptionOptions) -> Vec<Query<'static>> {
        Self::empty(options).describe(source, None)
    }

    /// The second half of `read`. The request's replies are the last of `replies`.
    pub fn resolve(
        source: &mut Connection,
        options: &SubscriptionOptions,
        replies: &[Reply],
    ) -> Result<Self> {
        let (existing, published) = Self::empty(options).parse(replies)?;
        if check_exist(&published.publications, &existing).is_ok() {
            return Ok(published);
        }
        let names = as_typed(&options.publications, &existing);
        if names.is_empty() {
            return Err(Error::stop(
                "--publication names no publication",
                "give it the name of one on the source",
            ));
        }
        if let Err(error) = check_exist(&names, &existing) {
            return Err(error.with_hint(fix_for_missing(&names, &existing, source)?));
        }
        let exact = Self { publications: names, ..Self::empty(options) };
        exact.parse_some(&source.run_all(exact.describe(source.capabilities(), None))?)
    }

    /// The statements that describe some of the tables again, for `parse_some`.
    pub fn request_some(&self, source: Capabilities, oids: &[SourceOid]) -> Vec<Query<'static>> {
        self.describe(source, Some(oids))
    }

    /// From replies that end with those to `request_some`. Tables that are not published are missing.
    pub fn parse_some(&self, replies: &[Reply]) -> Result<Self> {
        Ok(self.parse(replies)?.1)
    }

    pub fn read_some(&self, source: &mut Connection, oids: &[SourceOid]) -> Result<Self> {
        self.parse_some(&source.run_all(self.request_some(source.capabilities(), oids))?)
    }

    /// The tables as they are now, or `None` if none has changed. Those in `again` count as changed.
    pub fn updated(&self, source: &mut Connection, again: &[SourceOid]) -> Result<Option<Self>> {
        let bucket_of = |oid: SourceOid| oid.0 as usize % BUCKETS;
        let again: FxHashSet<SourceOid> = again.iter().copied().collect();
        let known: FxHashMap<SourceOid, i64> = (self.tables.iter())
            .filter(|table| !again.contains(&table.oid()))
            .map(|table| (table.oid(), table.digest))
            .collect();
        let mut combined = vec![0_i128; BUCKETS];
        known.iter().for_each(|(&oid, &digest)| combined[bucket_of(oid)] += i128::from(digest));

        // One snapshot for both steps, or one half of a swap of names could be seen without the other.
        let mut source = source.begin_read_only()?;
        let text = self.common_tables(source.capabilities()) + include_str!("changed_buckets.sql");
        let compare =
            source.spell(bind!(text, self.publications, None::<u32>, combined)).rows_as_json();
        let replies = source.run_all([INDEX_SCANS_ONLY.into(), PUBLICATIONS.into(), compare])?;
        let [_, existing, changed] = replies.as_slice() else {
            return Err(Error::unexpected("too few results"));
        };
        check_exist(&self.publications, &existing.json()?)
            .map_err(|error| error.with_hint("create it again, with the tables that it had"))?;
        let changed: Vec<ChangedBucket> = changed.json()?;
        if changed.is_empty() && known.len() == self.tables.len() {
            return Ok(None);
        }
        let buckets: FxHashSet<usize> = changed.iter().map(|changed| changed.bucket).collect();
        let present: FxHashMap<SourceOid, i64> =
            changed.into_iter().flat_map(|changed| changed.digests).collect();
        let is_current = |oid: &SourceOid| {
            known.contains_key(oid)
                && (!buckets.contains(&bucket_of(*oid)) || known.get(oid) == present.get(oid))
        };
        let to_describe: Vec<SourceOid> =
            present.keys().copied().filter(|oid| !is_current(oid)).collect();
        let mut updated = self.read_some(&mut source, &to_describe)?;
        updated.tables.extend(self.tables.iter().filter(|table| is_current(&table.oid())).cloned());
        updated.tables.sort_by(|a, b| a.name.cmp(&b.name));
        for (oid, kind) in &self.types {
            updated.types.entry(*oid).or_insert_with(|| kind.clone());
        }
        Ok(Some(updated))
    }

    pub fn oids(&self) -> Vec<SourceOid> {
        self.tables.iter().map(|table| table.oid()).collect()
    }

    pub fn by_oid(&self) -> FxHashMap<SourceOid, &SourceTable> {
        self.tables.iter().map(|table| (table.oid(), table.as_ref())).collect()
    }

    /// The arguments that name exactly these publications.
    pub fn arguments(&self) -> Vec<String> {
        self.publications.iter().map(|name| sql::pretty(name)).collect()
    }

    /// Also gives the names of all the source's publications.
    fn parse(&self, replies: &[Reply]) -> Result<(Vec<String>, Self)> {
        let [.., existing, tables, types] = replies else {
            return Err(Error::unexpected("too few results"));
        };
        let types = types::by_oid(types.json()?);
        let resolve = |table: Described| table.resolve(&types).map(Arc::new);
        let mut tables: Vec<Arc<SourceTable>> =
            tables.records()?.into_iter().map(resolve).collect::<Result<_>>()?;
        tables.sort_by(|a, b| a.name.cmp(&b.name));
        let publications = self.publications.clone();
        Ok((
            existing.json()?,
            Self {
                publications,
                tables,
                types,
                enum_hash_via_root: self.enum_hash_via_root,
                exclusions: self.exclusions.clone(),
            },
        ))
    }

    /// The stream sends the changes of a half detached partition under its own name or not at all, and it is neither
    /// a part of its parent nor a table of its own.
    pub fn check_no_pending_detach(&self) -> Result<()> {
        let pending = self
            .tables
            .iter()
            .find_map(|table| Some((&table.name, table.pending_detach.as_ref()?)));
        let Some((name, finalize)) = pending else { return Ok(()) };
        Err(Error::stop(
            format!(
                "a DETACH CONCURRENTLY from {name} has not ended, so the changes to that partition do not reach the target"
            ),
            format!("on the source, run: {finalize}"),
        ))
    }

    /// pgoutput has nothing like the option `enum_hash_via_root`.
    pub fn check_need_no_routing(&self) -> Result<()> {
        let Some(table) = self.tables.iter().find(|table| table.needs_routing) else {
            return Ok(());
        };
        Err(Error::stop(
            format!(
                "{} is partitioned by the hash of an enum, so its rows must come through it, and pgoutput does that only if the publication says so",
                table.name
            ),
            self.via_root_fix(),
        ))
    }

    pub fn via_root_fix(&self) -> String {
        let alter = |name: &String| {
            format!(
                "ALTER PUBLICATION {} SET (publish_via_partition_root = true);",
                sql::pretty(name)
            )
        };
        format!("on the source, run: {}", sql::join(self.publications.iter().map(alter), " "))
    }

    fn describe(&self, source: Capabilities, only: Option<&[SourceOid]>) -> Vec<Query<'static>> {
        let tables = self.common_tables(source)
            + &format!(
                include_str!("describe_tables.sql"),
                is_identity_index = IS_IDENTITY_INDEX,
                sends_truncate = source.sends_truncate
            );
        // One scan, which also brings the types of indexes and views, costs less than one for each table.
        let column_types = match only {
            None => {
                "SELECT atttypid FROM pg_attribute WHERE attrelid >= 16384 AND attnum > 0".into()
            }
            Some(only) => bind!(
                "SELECT atttypid FROM pg_attribute WHERE attrelid = ANY ($1) AND attnum > 0",
                only
            ),
        };
        vec![
            INDEX_SCANS_ONLY.into(),
            PUBLICATIONS.into(),
            bind!(source.spell(&tables), self.publications, only),
            types::query(column_types, source),
        ]
    }

    fn common_tables(&self, source: Capabilities) -> String {
        format!(
            include_str!("published_tables.sql"),
            stored_generated =
                if source.publishes_generated_columns { "pubgencols = 's'" } else { "false" },
            schemas = schema_memberships(source),
            is_excluded = self.exclusions.has_relation("c.oid"),
            filter_and_list = if source.has_publication_filters {
                "prqual::text, prattrs::int2[]"
            } else {
                "NULL, NULL"
            },
            state_schema = sql::literal(STATE_SCHEMA),
            state_tables = sql::text_array(STATE_TABLES),
            exception_count = exception_count(source),
            is_exception = if source.has_publication_exceptions { "prexcept" } else { "false" },
            hashes_enum = if self.enum_hash_via_root && source.publishes_partitioned_tables {
                HASHES_ENUM
            } else {
                "false"
            },
        )
    }
}

/// `pg_publication_namespace`, or before 15 an empty table with its columns.
pub(super) fn schema_memberships(source: Capabilities) -> &'static str {
    match source.has_publication_filters {
        true => "pg_publication_namespace",
        _ => "(SELECT 0::oid AS oid, 0::oid AS pnpubid, 0::oid AS pnnspid WHERE false)",
    }
}

/// An expression for `Membership::exception_count`.
pub(super) fn exception_count(source: Capabilities) -> &'static str {
    match source.has_publication_exceptions {
        true => "pg_stat_get_tuples_inserted('pg_publication_rel'::regclass)",
        false => "NULL::int8",
    }
}
