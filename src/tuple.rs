//! A row taken apart into datums.

use pgrx::pg_sys::{self, Datum};
use pgrx::varlena::{varatt_is_1b_e, vartag_1b_e};

/// The datums of one row, which point into memory that the server owns.
#[derive(Clone, Copy)]
pub struct Tuple<'a> {
    pub values: &'a [Datum],
    pub nulls: &'a [bool],
}

/// Room to take a row apart, kept from one row to the next.
#[derive(Default)]
pub struct TupleBuffer {
    values: Vec<Datum>,
    nulls: Vec<bool>,
}

impl TupleBuffer {
    /// # Safety
    /// `tuple` is a row of the relation that `descriptor` describes, and outlives the use of this.
    #[inline]
    pub unsafe fn deform(&mut self, tuple: pg_sys::HeapTuple, descriptor: pg_sys::TupleDesc) {
        // SAFETY: both arrays get room for every attribute. The server fills in the defaults of
        // columns that were added after the row was written.
        unsafe {
            let count = (*descriptor).natts as usize;
            self.values.resize(count, Datum::from(0));
            self.nulls.resize(count, true);
            let (values, nulls) = (self.values.as_mut_ptr(), self.nulls.as_mut_ptr());
            pg_sys::heap_deform_tuple(tuple, descriptor, values, nulls);
        }
    }

    #[inline]
    pub fn tuple(&self) -> Tuple<'_> {
        Tuple { values: &self.values, nulls: &self.nulls }
    }

    /// Takes from the old row each TOASTed value that an update left out of this one.
    ///
    /// # Safety
    /// Both rows are live, and `varlenas` indexes attributes of variable length.
    pub unsafe fn borrow_unchanged(&mut self, old: Tuple, varlenas: &[usize]) {
        for &index in varlenas {
            // SAFETY: the attribute is a varlena that is not null.
            if !self.nulls[index] && !old.nulls[index] && unsafe { is_on_disk(self.values[index]) }
            {
                self.values[index] = old.values[index];
            }
        }
    }
}

/// In a decoded change this marks an unchanged TOASTed value, which must never be fetched.
///
/// # Safety
/// `datum` is a varlena.
#[inline]
pub unsafe fn is_on_disk(datum: Datum) -> bool {
    let varlena = datum.cast_mut_ptr::<pg_sys::varlena>();
    // SAFETY: an external varlena has a tag after its first byte.
    unsafe {
        varatt_is_1b_e(varlena)
            && u32::from(vartag_1b_e(varlena)) == pg_sys::vartag_external::VARTAG_ONDISK
    }
}
