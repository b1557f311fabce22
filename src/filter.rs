//! Row filters.

use pgmi_wire::Operation;
use pgrx::pg_sys::{self, Datum};

use crate::catalog::OpenRelation;
use crate::compat;
use crate::publication::Terms;
use crate::tuple::Tuple;

/// The filters of one table. Its pointers live in the table's memory context.
pub struct RowFilter {
    /// By operation. A row passes if any condition holds, or if there is none.
    conditions: [Vec<*mut pg_sys::ExprState>; 3],
    context: *mut pg_sys::ExprContext,
    /// For each attribute of the published relation, its index in the changed table's rows.
    sources: Vec<Option<usize>>,
}

impl RowFilter {
    /// `None` if no publication filters the table. Allocates in the current memory context.
    pub fn prepare(
        terms: &[Terms],
        published: &OpenRelation,
        sources: &[Option<usize>],
    ) -> Option<Self> {
        terms.iter().any(|terms| terms.filter.is_some()).then_some(())?;
        // SAFETY: the filters come from the catalog for `published`, which is open. The slot gets
        // its own descriptor, and is marked as holding a whole virtual tuple.
        unsafe {
            let executor = pg_sys::CreateExecutorState();
            let context = pg_sys::CreateExprContext(executor);
            let descriptor = pg_sys::CreateTupleDescCopy(published.descriptor());
            let slot =
                pg_sys::MakeSingleTupleTableSlot(descriptor, &raw const pg_sys::TTSOpsVirtual);
            (*context).ecxt_scantuple = pg_sys::ExecStoreAllNullTuple(slot);
            let conditions =
                [Operation::Insert, Operation::Update, Operation::Delete].map(|operation| {
                    let sending = terms.iter().filter(|terms| terms.actions.includes(operation));
                    let filters: Option<Vec<_>> =
                        sending.map(|terms| terms.filter.as_ref()).collect();
                    let prepare = |filter: &std::ffi::CString| {
                        let tree = pg_sys::stringToNode(filter.as_ptr()).cast();
                        let tree = compat::expand_virtual_columns(tree, published.as_ptr());
                        pg_sys::ExecPrepareExpr(tree.cast(), executor)
                    };
                    filters.unwrap_or_default().into_iter().map(prepare).collect()
                });
            Some(Self { conditions, context, sources: sources.to_vec() })
        }
    }

    /// What a change becomes: an update that crosses the filter is an insert or a delete.
    ///
    /// # Safety
    /// The tuples are live rows of the table that this filter was prepared for.
    pub unsafe fn apply(
        &self,
        operation: Operation,
        old: Option<Tuple>,
        new: Option<Tuple>,
    ) -> Option<Operation> {
        // SAFETY: by the caller's promise.
        let passes = |tuple: Tuple| unsafe { self.passes(operation, tuple) };
        match (old.map(passes), new.map(passes)) {
            (Some(false), Some(true)) => Some(Operation::Insert),
            (Some(true), Some(false)) => Some(Operation::Delete),
            (Some(true), _) | (_, Some(true)) => Some(operation),
            _ => None,
        }
    }

    unsafe fn passes(&self, operation: Operation, tuple: Tuple) -> bool {
        let conditions = &self.conditions[operation as usize];
        // SAFETY: the slot has one place for each of `sources`, and the boundary catches errors.
        unsafe {
            let slot = (*self.context).ecxt_scantuple;
            for (index, source) in self.sources.iter().enumerate() {
                *(*slot).tts_values.add(index) =
                    source.map_or(Datum::from(0), |at| tuple.values[at]);
                *(*slot).tts_isnull.add(index) = source.is_none_or(|at| tuple.nulls[at]);
            }
            let holds = |&condition: &*mut pg_sys::ExprState| {
                let Some(evaluate) = (*condition).evalfunc else { return false };
                let mut is_null = false;
                let result = pg_sys::ffi::pg_guard_ffi_boundary(|| {
                    evaluate(condition, self.context, &mut is_null)
                });
                !is_null && result.value() != 0
            };
            conditions.is_empty() || conditions.iter().any(holds)
        }
    }
}
