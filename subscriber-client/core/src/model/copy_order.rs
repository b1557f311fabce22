//! The order in which the tables of one snapshot are copied.
//!
//! The small tables go first, so that they stream soon and their changes need not wait in the queue. The largest table
//! follows them. Its indexes take the longest to build, and the other tables are copied meanwhile.

/// The small tables together have no more than one part in this many of all bytes, so they hardly delay the others.
const PARTS: u64 = 20;

pub fn sort<T>(tables: &mut [T], bytes_of: impl Fn(&T) -> u64) {
    tables.sort_by_cached_key(&bytes_of);
    let most = tables.iter().map(&bytes_of).sum::<u64>() / PARTS;
    let mut so_far = 0;
    let small = tables.iter().take_while(|table| {
        so_far += bytes_of(table);
        so_far <= most
    });
    let count = small.count();
    // The sort is stable, so tables of one size stay in their order.
    tables[count..].sort_by_cached_key(|table| std::cmp::Reverse(bytes_of(table)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_small_tables_go_first_and_then_the_largest() {
        let cases: [(&[u64], &[u64]); 5] = [
            (&[], &[]),
            (&[7], &[7]),
            (&[300, 2, 1000, 1, 40, 100], &[1, 2, 40, 1000, 300, 100]),
            (&[10, 30, 20], &[30, 20, 10]),
            // Each is small beside the largest, but together they are not.
            (&[2, 2, 2, 2, 2, 90], &[2, 2, 90, 2, 2, 2]),
        ];
        for (sizes, expected) in cases {
            let mut sizes = sizes.to_vec();
            sort(&mut sizes, |&bytes| bytes);
            assert_eq!(sizes, expected);
        }
    }
}
