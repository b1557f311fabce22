//! Which pages a statement needs for each of its rows.

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Access {
    /// Those on the way to the row with the old key.
    OldRow,
    /// Those of each index where the new row's entry goes.
    NewEntries,
    /// The old row, and the new entries unless the update is HOT.
    Update,
}
