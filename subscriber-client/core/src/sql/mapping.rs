//! How the cells of a source table's rows map onto a target table.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pgmi_wire::{Cell, Column, Identity, Operation, Relation, Row};
use rustc_hash::FxHashSet;

use super::code::Restriction;
use super::column_map::ColumnMap;
use super::conversion::Conversion;
use super::set_rules::SetRules;
use super::table::{TargetColumn, TargetTable};
use crate::model::error;
use crate::model::settings::ValueSetting;
use crate::model::types::share_binary_form;

/// Why a relation cannot be mapped onto a table.
pub enum SchemaMismatch {
    /// The types differ, so the values must come as text.
    NeedsText,
    MissingColumn,
}

/// What becomes of an update or a delete that finds no row.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum OnMissing {
    /// The target is not known to have had the row.
    #[default]
    PassOver,
    /// An update brings its row back. One that lacks some of the row's values needs a new copy.
    Restore,
    /// The table may have a gap, and this or a conflict shows that it has.
    CopyAgain,
}

pub struct RelationMapping {
    /// Unique in the process.
    pub id: u64,
    columns: ColumnMap,
    /// The settings under which its values must be read, whatever the target's own are.
    pub fixed_settings: Vec<ValueSetting>,
    /// `None` if its changes cannot be written as sets.
    pub rules: Option<SetRules>,
    /// The columns that may not hold a value unchanged, by their indexes among the relation's.
    pub conversions: Vec<(usize, Conversion)>,
    pub on_missing: OnMissing,
    /// The new cells that an index or a partition key depends on.
    pub indexed_cells: Vec<usize>,
    /// Whether writing its rows runs code of an untrusted role. `restriction` says how that is done.
    pub is_restricted: bool,
}

impl RelationMapping {
    pub fn new(relation: Arc<Relation>, table: Arc<TargetTable>) -> Result<Self, SchemaMismatch> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let columns = ColumnMap::new(relation, table).ok_or(SchemaMismatch::MissingColumn)?;
        let ColumnMap { relation, table, .. } = &columns;
        let targets = || (0..columns.width()).map(|at| columns.column(at));
        let mut pairs = relation.columns.iter().zip(targets());
        if !relation.text
            && !pairs
                .all(|(a, b)| share_binary_form(&a.type_shape, &b.type_info.binary_signature()))
        {
            return Err(SchemaMismatch::NeedsText);
        }
        let conversion = |(at, source): (usize, &Column)| {
            Some((at, Conversion::of(&source.type_name, &source.type_shape, columns.column(at))?))
        };
        let conversions: Vec<(usize, Conversion)> =
            relation.columns.iter().enumerate().filter_map(conversion).collect();
        if !relation.text && conversions.iter().any(|(_, conversion)| conversion.needs_text()) {
            return Err(SchemaMismatch::NeedsText);
        }
        // Only as text can such a value get to the role that may check it.
        if !relation.text && targets().any(|column| table.runs_code_on_input(column)) {
            return Err(SchemaMismatch::NeedsText);
        }
        let is_sent = |name: &str| relation.columns.iter().any(|column| column.name == name);
        let is_restricted = !matches!(table.restriction(is_sent), Ok(None));

        let mut fixed_settings = if table.dialect.keeps_binary_values() {
            Vec::new()
        } else {
            ValueSetting::ALL.to_vec()
        };
        for (source, target) in relation.columns.iter().zip(targets()) {
            fixed_settings.extend(settings_for(relation.text || is_restricted, source, target));
        }
        // Restricted statements take their values as text.
        fixed_settings.extend(is_restricted.then_some(ValueSetting::ExtraFloatDigits));
        // As in native replication, a value with no time zone is read in the target's.
        if conversions.iter().any(|(_, conversion)| conversion.adds_zone()) {
            fixed_settings.retain(|&setting| setting != ValueSetting::TimeZone);
        }
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let rules = if is_restricted { None } else { SetRules::of(&columns) };
        let in_indexes = table.indexes().flat_map(|index| &index.columns);
        let in_partition_keys = table.family.iter().flat_map(|member| &member.partition_key);
        let indexed: FxHashSet<&String> = in_indexes.chain(in_partition_keys).flatten().collect();
        let indexed_cells =
            (0..columns.width()).filter(|&at| indexed.contains(&columns.column(at).name)).collect();
        Ok(Self {
            id,
            indexed_cells,
            columns,
            fixed_settings,
            rules,
            conversions,
            on_missing: OnMissing::default(),
            is_restricted,
        })
    }

    pub fn with_on_missing(mut self, on_missing: OnMissing) -> Self {
        self.on_missing = on_missing;
        self.rules
            .iter_mut()
            .for_each(|rules| rules.restores_rows = on_missing == OnMissing::Restore);
        self
    }

    /// Whether a change that finds no row is only counted.
    pub fn passes_over(&self, operation: Operation) -> bool {
        match self.on_missing {
            OnMissing::PassOver => true,
            OnMissing::Restore => operation == Operation::Delete,
            OnMissing::CopyAgain => false,
        }
    }

    pub fn restriction(&self) -> error::Result<Option<Restriction>> {
        if self.is_restricted {
            self.table.restriction(|name| self.cell_of(name).is_some())
        } else {
            Ok(None)
        }
    }

    /// The type in which pgmi's own role can hold the values of the column at `index`, without running any code.
    pub fn staged_type(&self, index: usize) -> &str {
        let column = self.column(index);
        if self.table.runs_code_on_input(column) { "text" } else { column.stored_type() }
    }

    /// The value for the column at `index`, from an expression of its `staged_type`.
    pub fn unstaged(&self, index: usize, staged: String) -> String {
        let column = self.column(index);
        if self.table.runs_code_on_input(column) {
            format!("{staged}::{}", column.type_info.base.name)
        } else {
            staged
        }
    }

    pub fn unchanged_cells(&self, cells: &[Cell]) -> Vec<usize> {
        (0..self.width()).filter(|&at| cells[at] == Cell::Unchanged).collect()
    }

    /// The number, among `keys`, of the column that picks a row's shard.
    pub fn distribution_key(&self) -> Option<usize> {
        let cell = self.cell_of(&self.table.distribution_column()?.name)?;
        self.keys.iter().position(|&key| key == cell)
    }

    /// Whether an update needs a statement that deletes and inserts, because it may change a column that UPDATE cannot assign.
    pub fn may_need_new_row(&self, cells: &[Cell]) -> bool {
        let is_same = |at: usize| {
            let old = self
                .keys
                .iter()
                .position(|&key| key == at)
                .map(|key_number| cells[self.width() + key_number]);
            cells[at] == Cell::Unchanged || Some(cells[at]) == old
        };
        !self.table.dialect.replaces_rows_in_one_statement()
            && self.assigned().any(|at| self.table.is_fixed(self.column(at)) && !is_same(at))
    }

    /// Whether an update that keeps its key has no need to assign this cell.
    pub fn is_kept_with_key(&self, cell: usize) -> bool {
        let picks_shard = || {
            self.table.distribution_column().is_some_and(|own| own.name == self.column(cell).name)
        };
        self.rules.iter().any(|rules| {
            rules.key_cells().any(|key| key == cell)
                && (rules.has_exact_keys(self) || picks_shard())
        })
    }

    /// False if a row can also be found by its partition's own key, or by a converted value.
    pub fn finds_only_identical(&self) -> bool {
        let is_same_type =
            |&at: &usize| self.relation.columns[at].type_name == self.column(at).type_name;
        self.keys.iter().all(is_same_type)
            && !(self.relation.identity == Identity::Full && self.table.has_partition_keys())
    }

    /// Whether every column of a set can go as a binary array.
    pub fn takes_arrays(&self) -> bool {
        let fits = |at: usize| {
            self.column(at).type_info.base.array_oid != 0
                && self.column(at).type_info.array_oid != 0
        };
        !self.relation.text && (0..self.width()).all(fits)
    }

    /// Fewer rows than this do not repay a set, whose plan covers every partition.
    pub fn min_set_rows(&self) -> usize {
        // A set for a distributed table runs on every shard.
        if self.table.distribution_column().is_some() {
            16
        } else {
            4 + self.table.family.len() / 4
        }
    }

    /// The numbers, among `keys`, of the columns that the table or a partition is partitioned by.
    pub fn pruning_keys(&self) -> Vec<usize> {
        let partitions_by = |&key_number: &usize| {
            let name = &self.column(self.keys[key_number]).name;
            let mut keys =
                self.table.family.iter().flat_map(|member| member.partition_key.iter().flatten());
            keys.any(|key| key == name)
        };
        self.rules
            .iter()
            .flat_map(|rules| &rules.identifying)
            .copied()
            .filter(partitions_by)
            .collect()
    }

    /// Lays any row out as an update's: the new cells, then the key by which to find the row.
    pub fn spread<'a>(&self, operation: Operation, row: Row<'a>, cells: &mut Vec<Cell<'a>>) {
        spread(self.width(), &self.keys, operation, row, cells);
    }
}

/// As `RelationMapping::spread`, for rows with this many new cells and these key columns.
pub fn spread<'a>(
    width: usize,
    keys: &[usize],
    operation: Operation,
    row: Row<'a>,
    cells: &mut Vec<Cell<'a>>,
) {
    cells.clear();
    if operation == Operation::Delete {
        cells.resize(width, Cell::Unchanged);
    }
    cells.extend(row.cells());
    cells.resize(width + keys.len(), Cell::Unchanged);
    for (key_number, &key) in keys.iter().enumerate() {
        if cells[width + key_number] == Cell::Unchanged {
            cells[width + key_number] = cells[key];
        }
    }
}

/// The source prints text forms under fixed settings. Most read the same under any others.
fn settings_for(is_text: bool, source: &Column, target: &TargetColumn) -> Vec<ValueSetting> {
    let has = |names: &[&str]| is_text && target.type_info.contains_any_of(names);
    let is_converted = source.type_name != target.type_name;
    let had = |prefix: &str| source.type_shape.split(' ').any(|part| part.starts_with(prefix));

    let is_compared_as_text = source.key && (target.equality.is_none() || is_converted);
    let needs = [
        (ValueSetting::ArrayNulls, has(&["array"])),
        (ValueSetting::LcMonetary, has(&["money"])),
        (ValueSetting::XmlOption, has(&["xml"])),
        (ValueSetting::IntervalStyle, is_converted && has(&["interval"]) && !had("interval")),
        (
            ValueSetting::DateStyle,
            is_converted
                && has(&["date", "timestamp", "timestamptz"])
                && !had("date")
                && !had("time"),
        ),
        (ValueSetting::ExtraFloatDigits, is_compared_as_text),
    ];
    needs.into_iter().filter(|(_, is_needed)| *is_needed).map(|(setting, _)| setting).collect()
}

impl Deref for RelationMapping {
    type Target = ColumnMap;

    fn deref(&self) -> &ColumnMap {
        &self.columns
    }
}
