//! Lists the coordinates of a tensor's true elements.

/// `to` has a row of coordinates for each axis of `shape`.
pub fn run(flags: &[u8], shape: &[usize], to: &mut [i64]) {
    let (count, (&width, leading)) =
        (to.len() / shape.len(), shape.split_last().expect("rank > 0"));
    let (outer, columns) = to.split_at_mut(leading.len() * count);
    let mut found = 0;
    for (row, flags) in flags.chunks(width.max(1)).enumerate() {
        let first = found;
        // Each column is written and only then kept or not, since a branch would often be mispredicted.
        for (column, &flag) in (0..).zip(flags) {
            let Some(slot) = columns.get_mut(found) else { break };
            *slot = column;
            found += usize::from(flag != 0);
        }
        if found > first {
            let mut rest = row;
            for (coordinates, &extent) in outer.chunks_mut(count).zip(leading).rev() {
                coordinates[first..found].fill((rest % extent) as i64);
                rest /= extent;
            }
        }
    }
}
