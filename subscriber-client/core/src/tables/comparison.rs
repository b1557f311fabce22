//! What the comparison of a table with its source has found.

use crate::model::error::Error;
use crate::model::fingerprint::Fingerprint;
use crate::model::oid::TargetOid;

pub enum Comparison {
    Equal,
    /// Its rows were only moved, by VACUUM FULL or CLUSTER.
    Vacuumed,
    Different {
        how: String,
    },
    NotComparable {
        why: String,
    },
    /// No copy can be made either until a person has acted.
    Blocked(Error),
}

pub struct Compared {
    /// The pair that was compared. If either has changed since, the result says nothing.
    pub source: Fingerprint,
    pub target: TargetOid,
    pub comparison: Comparison,
}
