//! The OIDs of tables. The two servers number theirs apart, so each has a type of its own.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! table_oid {
    ($name:ident) => {
        #[derive(
            Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
        )]
        #[serde(transparent)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

table_oid!(SourceOid);
table_oid!(TargetOid);
