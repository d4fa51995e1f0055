//! The tile instructions in plain arithmetic, so that the kernel is tested on processors without them.

use super::SIDE;
use super::tiles::Tiles;
use crate::target::cpu::finish::Matrix;

type Row = [u32; SIDE];

#[derive(Default)]
pub struct Twin([[Row; SIDE]; 8]);

/// The instructions take a subnormal number as zero, and give none.
fn flush(value: f32) -> f32 {
    if value.is_subnormal() { 0.0 } else { value }
}

impl Tiles for Twin {
    unsafe fn zero<const TILE: u8>(&mut self) {
        self.0[TILE as usize] = Default::default();
    }

    unsafe fn load<const TILE: u8>(&mut self, from: Matrix) {
        for (position, row) in self.0[TILE as usize].iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *row = unsafe { from.at(position, 0).cast::<Row>().read() };
        }
    }

    unsafe fn store<const TILE: u8>(&mut self, to: Matrix) {
        for (position, row) in self.0[TILE as usize].iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { to.at(position, 0).cast::<Row>().write(*row) };
        }
    }

    unsafe fn multiply<const SUMS: u8, const LEFT: u8, const RIGHT: u8>(&mut self, bytes: bool) {
        let (left, right) = (self.0[LEFT as usize], self.0[RIGHT as usize]);
        for (sums, left) in self.0[SUMS as usize].iter_mut().zip(left) {
            for (column, sum) in sums.iter_mut().enumerate() {
                let words = left.iter().zip(&right).map(|(&x, row)| (x, row[column]));
                *sum = if bytes { add_bytes(*sum, words) } else { add_floats(*sum, words) };
            }
        }
    }
}

fn add_bytes(sum: u32, words: impl Iterator<Item = (u32, u32)>) -> u32 {
    let bytes = words.flat_map(|(x, y)| x.to_le_bytes().into_iter().zip(y.to_le_bytes()));
    bytes.fold(sum, |sum, (x, y)| sum.wrapping_add_signed(i32::from(x) * i32::from(y as i8)))
}

fn add_floats(sum: u32, words: impl Iterator<Item = (u32, u32)>) -> u32 {
    let term = |word: u32, shift: u32| flush(f32::from_bits(word >> shift << 16));
    let (even, odd) = words.fold((0.0, 0.0), |(even, odd), (x, y)| {
        (flush(even + term(x, 0) * term(y, 0)), flush(odd + term(x, 16) * term(y, 16)))
    });
    flush(f32::from_bits(sum) + (even + odd)).to_bits()
}
