//! Each table's state, through changes on either server.

mod drift;
mod map;
mod missed_rows;
mod own_data;
mod publications;
mod renames;
mod table_changes;
