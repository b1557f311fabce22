//! Tables and relations for the tests of the builders, with no server.

use pgmi_wire::{Column, Identity, Relation};
use rustc_hash::FxHashMap;

use super::equality::Equality;
use super::mapping::RelationMapping;
use super::table::{Index, IndexKey, Member, MemberKind, TargetColumn, TargetTable};
use crate::model::dialect::Dialect;
use crate::model::oid::TargetOid;
use crate::model::sql::TableName;
use crate::model::types::{BaseType, Type};

pub fn column(number: i16, name: &str, type_name: &str) -> TargetColumn {
    let (oid, array_oid) = match type_name {
        "int4" => (23, 1007),
        "int8" => (20, 1016),
        "text" => (25, 1009),
        other => panic!("{other}"),
    };
    let base = BaseType { oid, array_oid, name: type_name.into(), with_modifier: type_name.into() };
    let type_info = Type {
        oid,
        array_oid,
        is_portable: true,
        parts: vec![type_name.into()],
        base,
        ..Type::default()
    };
    TargetColumn {
        table_oid: TargetOid(1),
        number,
        name: name.into(),
        type_oid: oid,
        type_name: type_name.into(),
        is_generated: false,
        is_virtual: false,
        is_always_identity: false,
        needs_value: false,
        is_deterministic: true,
        collation: None,
        equality: Equality::default_of(&type_info, &FxHashMap::default()),
        type_info: type_info.into(),
    }
}

pub fn btree_equality() -> Equality {
    let operator = |name: &str| format!("OPERATOR(pg_catalog.{name})");
    let ordering = serde_json::json!({"less": operator("<"), "at_most": operator("<="), "at_least": operator(">="), "greater": operator(">")});
    serde_json::from_value(serde_json::json!({"operator": operator("="), "ordering": ordering}))
        .unwrap()
}

/// `s.t (id int4 PRIMARY KEY, v text)`.
pub fn table() -> TargetTable {
    let columns = vec![column(1, "id", "int4"), column(2, "v", "text")];
    let key =
        IndexKey { column: "id".into(), class: 1978, collation: None, equality: btree_equality() };
    let primary_key = Index {
        name: Some("t_pkey".into()),
        is_unique: true,
        is_immediate: true,
        is_identity: true,
        can_be_searched: true,
        columns: vec![Some("id".into())],
        keys: Some(vec![key]),
    };
    let member = Member {
        name: "s.t".into(),
        kind: MemberKind::Ordinary,
        is_unlogged: false,
        has_not_valid: false,
        generated: Vec::new(),
        partition_key: Vec::new(),
        is_hash_partitioned: false,
        identity_key: None,
    };
    TargetTable {
        oid: TargetOid(1),
        name: TableName { schema: "s".into(), name: "t".into() },
        name_digest: 0,
        is_partitioned: false,
        partition_root: None,
        family: vec![member],
        columns,
        unique_indexes: vec![primary_key],
        other_indexes: Vec::new(),
        triggers: None,
        has_rules: false,
        relies_on_row_order: false,
        lock_share: 0.0,
        dialect: Dialect::Postgres,
        code: None,
    }
}

/// A source table with the same columns, whose key is the first.
pub fn relation_of(table: &TargetTable) -> Relation {
    let mut relation = Relation::default();
    relation.identity = Identity::Key;
    for (at, own) in table.columns.iter().enumerate() {
        let mut sent = Column::default();
        sent.name.clone_from(&own.name);
        sent.type_name.clone_from(&own.type_name);
        sent.type_shape = own.type_info.binary_signature();
        sent.key = at == 0;
        relation.columns.push(sent);
    }
    relation
}

pub fn mapping(table: TargetTable) -> RelationMapping {
    RelationMapping::new(relation_of(&table).into(), table.into()).ok().unwrap()
}
