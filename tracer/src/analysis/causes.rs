//! Lost time by cause alone, which `steal` and `exits` show beside their own figures.

use serde::Serialize;

use super::engine::Cause;
use crate::base::time::Nanos;
use crate::model::stats::TimeTotals;

#[derive(Debug, Serialize)]
pub(crate) struct CauseShare {
    pub(crate) cause: Cause,
    pub(crate) ns: Nanos,
}

impl CauseShare {
    /// In falling order.
    pub(super) fn all(totals: &TimeTotals<Cause>) -> Vec<Self> {
        totals
            .largest_first()
            .into_iter()
            .map(|(cause, sum)| Self { cause, ns: sum.time })
            .collect()
    }
}

/// Such as `CPU limit (1.20 s), exits (3.00 ms)`.
pub(crate) fn in_words(shares: &[CauseShare]) -> String {
    let each = shares.iter().map(|share| format!("{} ({})", share.cause.words(), share.ns));
    each.collect::<Vec<_>>().join(", ")
}
