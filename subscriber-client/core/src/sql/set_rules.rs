//! What a table's keys and indexes allow when its changes are written as sets. This does no I/O.

use pgmi_wire::Identity;

use super::column_map::{ColumnMap, is_rounded_by_input};
use super::table::{Index, is_exact};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FindBy {
    /// The table has only inserts.
    Nothing,
    /// A unique index of the target serves the key.
    UniqueKey,
    /// Only the source knows the key to be unique. A change must find exactly one row.
    OtherKey,
    /// Several rows may be identical, and a change takes any one of them.
    WholeRow,
}

/// A unique index beside the key, whose values can be looked up.
#[derive(Debug)]
pub struct OtherUnique {
    /// Its number among the table's unique indexes.
    pub index: usize,
    /// The cells that decide its entry.
    pub cells: Vec<usize>,
    /// With no expression and no predicate, equal cells mean a collision, unless one is NULL.
    pub is_plain: bool,
}

#[derive(Debug)]
pub struct SetRules {
    pub find_by: FindBy,
    /// The number of a row's new cells.
    pub width: usize,
    /// For each of the relation's key columns, its new cell.
    pub keys: Vec<usize>,
    /// The numbers, among `keys`, of those that find the row.
    pub identifying: Vec<usize>,
    pub uniques: Vec<OtherUnique>,
    /// Set if only the target can tell which rows collide: the cells that its indexes depend on.
    /// Writes then keep their order, and only an update that leaves these cells alone is collapsed.
    pub ordered_by: Option<Vec<usize>>,
    /// Whether two rows can collide only in cells that have the same bytes. An expression, a predicate or
    /// a type such as numeric lets others collide too.
    pub collides_by_bytes: bool,
    /// Whether the target has no column of its own, whose value a delete and an insert would lose.
    pub sends_whole_rows: bool,
    /// Whether an update that finds no row inserts it.
    pub restores_rows: bool,
}

impl SetRules {
    /// `None` if each change needs a statement of its own.
    pub fn of(mapping: &ColumnMap) -> Option<Self> {
        let table = &mapping.table;
        if table.observes_order() || table.exceeds_lock_table() {
            return None;
        }
        let find_by = match (mapping.relation.identity, mapping.lookup_index()) {
            (Identity::Nothing, _) => FindBy::Nothing,
            (_, Some(_)) => FindBy::UniqueKey,
            (Identity::Full, None) => FindBy::WholeRow,
            _ => FindBy::OtherKey,
        };
        let identifies = |&key_number: &usize| {
            let name = &mapping.column(mapping.keys[key_number]).name;
            match (mapping.relation.identity, mapping.lookup_index()) {
                (Identity::Full, Some(index)) => index.has_column(name),
                (Identity::Full, None) => !table.is_computed(name),
                _ => true,
            }
        };
        let mut rules = Self {
            find_by,
            width: mapping.width(),
            keys: mapping.keys.clone(),
            identifying: (0..mapping.keys.len()).filter(identifies).collect(),
            uniques: Vec::new(),
            ordered_by: None,
            collides_by_bytes: true,
            sends_whole_rows: table
                .own_columns(|name| mapping.cell_of(name).is_some())
                .next()
                .is_none(),
            restores_rows: false,
        };
        let is_rounded = |cell: usize| is_rounded_by_input(mapping, cell);
        let has_version_ids = table.dialect.has_one_copy_of_each_row();
        if rules.needs_version_ids()
            && (!has_version_ids
                || rules.identifying.is_empty()
                || rules.key_cells().any(is_rounded))
        {
            return None;
        }
        rules.add_constraints(mapping);
        Some(rules)
    }

    /// Whether rows are first looked up, and then written by where they are.
    pub fn needs_version_ids(&self) -> bool {
        matches!(self.find_by, FindBy::OtherKey | FindBy::WholeRow)
    }

    /// The new cells of the columns that find the row.
    pub fn key_cells(&self) -> impl Iterator<Item = usize> + Clone {
        self.identifying.iter().map(|&key_number| self.keys[key_number])
    }

    /// Whether changes to different keys cannot affect each other.
    pub fn has_independent_keys(&self) -> bool {
        self.find_by == FindBy::UniqueKey && self.uniques.is_empty() && self.ordered_by.is_none()
    }

    /// Whether two keys are equal on the target just if their bytes are.
    pub fn has_exact_keys(&self, mapping: &ColumnMap) -> bool {
        let indexed =
            mapping.lookup_index().into_iter().flat_map(|index| index.keys.iter().flatten());
        self.key_cells().all(|cell| is_exact(mapping.column(cell)) && !mapping.may_round(cell))
            && indexed.into_iter().all(|key| key.equality.is_exact())
    }

    fn add_constraints(&mut self, mapping: &ColumnMap) {
        let table = &mapping.table;
        let own = table.unique_indexes.iter().enumerate().map(|(at, index)| (Some(at), index));
        let of_partitions = table.other_indexes.iter().map(|index| (None, index));
        let mut constrained = self.key_cells().collect::<Vec<_>>();
        let mut needs_order = false;
        // The target does not check a deferrable constraint for a replica's writes.
        for (at, index) in own.chain(of_partitions).filter(|(_, i)| i.is_unique && i.is_immediate) {
            let Some(cells) = cells_of(index, mapping) else {
                constrained.extend(0..self.width);
                needs_order = true;
                continue;
            };
            let is_on_key = index.keys.is_some()
                && cells.len() == index.columns.len()
                && cells.len() == self.identifying.len()
                && self.key_cells().all(|cell| cells.contains(&cell));
            let is_the_key = match self.find_by {
                FindBy::UniqueKey => {
                    mapping.lookup_index().is_some_and(|key| key.name == index.name)
                }
                FindBy::OtherKey => true,
                _ => false,
            };
            // No replicated value can make two rows collide in an index on the target's own columns.
            if cells.is_empty() {
                continue;
            }
            self.collides_by_bytes &= cells.iter().all(|&cell| is_exact(mapping.column(cell)))
                && index
                    .keys
                    .as_ref()
                    .is_some_and(|keys| keys.iter().all(|key| key.equality.is_exact()));
            if is_on_key && is_the_key {
                continue;
            }
            constrained.extend(&cells);
            match at {
                Some(at) if index.can_be_searched && cells.len() == index.columns.len() => {
                    self.uniques.push(OtherUnique {
                        index: at,
                        cells,
                        is_plain: index.keys.is_some(),
                    });
                }
                _ => needs_order = true,
            }
        }
        if needs_order || (self.needs_version_ids() && !self.uniques.is_empty()) {
            self.uniques.clear();
            self.ordered_by = Some(constrained);
        }
    }
}

/// The cells of those of the index's columns that are sent. `None` if any cell may affect it.
fn cells_of(index: &Index, mapping: &ColumnMap) -> Option<Vec<usize>> {
    let mut cells = Vec::new();
    for name in &index.columns {
        let name = name.as_ref()?;
        let cell = mapping.cell_of(name);
        let is_key = cell.is_some_and(|cell| mapping.keys.contains(&cell))
            && mapping.lookup_index().is_some_and(|key| key.name == index.name);
        if mapping.table.is_computed(name) && !is_key {
            return None;
        }
        cells.extend(cell);
    }
    (!index.columns.is_empty()).then_some(cells)
}
