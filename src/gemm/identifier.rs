//! Tensile's names for contractions, such as `Contraction_l_Alik_Bljk_Cijk_Dijk`.

use super::{BatchIndex, BoundIndex, FreeIndex, Indices, Problem, TensorName, ensure};
use crate::{Error, Result};

pub fn of_gemm([a_is_transposed, b_is_transposed]: [bool; 2]) -> String {
    let a = if a_is_transposed { "lik" } else { "ilk" };
    let b = if b_is_transposed { "jlk" } else { "ljk" };
    format!("Contraction_l_A{a}_B{b}_Cijk_Dijk")
}

/// The indices, and which of A, B, C and D are conjugated.
pub fn parse(identifier: &str) -> Result<(Indices, [bool; 4])> {
    read(identifier).map_err(|error: Error| {
        error.at(format!("the identifier `{}`", identifier.escape_debug())).help(
            "write Contraction_<summed>_A<indices>_B<indices>_C<indices>_D<indices>, such as \
             Contraction_l_Ailk_Bljk_Cijk_Dijk",
        )
    })
}

fn read(identifier: &str) -> Result<(Indices, [bool; 4])> {
    let parts: Vec<_> = identifier.split('_').collect();
    ensure!(parts.len() == 6 && parts[0] == "Contraction", "it does not have the six parts");
    let (mut tensors, mut conjugates) = ([""; 4], [false; 4]);
    for (at, name) in TensorName::ALL.into_iter().enumerate() {
        let part = parts[at + 2];
        ensure!(part.starts_with(&name.to_string()), "`{part}` does not start with {name}");
        let letters = &part[1..];
        conjugates[at] = letters.ends_with('C');
        tensors[at] = letters.strip_suffix('C').unwrap_or(letters);
    }
    for letters in tensors.iter().chain(&parts[1..2]).map(|it| it.to_ascii_lowercase()) {
        for (at, letter) in letters.char_indices() {
            ensure!(letter.is_ascii_alphabetic(), "`{letter}` is not a letter");
            ensure!(letters.find(letter) == Some(at), "`{letters}` repeats `{letter}`");
        }
    }
    let places = |letter: char| {
        tensors.map(|letters| letters.chars().position(|it| it.eq_ignore_ascii_case(&letter)))
    };
    let mut indices = Indices::default();
    for letter in tensors[3].chars() {
        match places(letter) {
            [Some(a), Some(b), Some(c), Some(d)] => indices.batch.push(BatchIndex { a, b, c, d }),
            [Some(i), None, Some(c), Some(d)] => {
                indices.free.push(FreeIndex { is_a: true, i, c, d })
            }
            [None, Some(i), Some(c), Some(d)] => {
                indices.free.push(FreeIndex { is_a: false, i, c, d })
            }
            _ => ensure!(false, "D's index `{letter}` must be in C, and in A or B"),
        }
    }
    for letter in parts[1].chars() {
        let [Some(a), Some(b), None, None] = places(letter) else {
            let message = format!("the summed index `{letter}` must be in A and B, and no other");
            return Err(Error::invalid_input(message));
        };
        let mirrored = [0, 1].map(|side| tensors[side].contains(letter.to_ascii_uppercase()));
        indices.bound.push(BoundIndex { a, b, mirrored });
    }
    let summed = parts[1].to_ascii_lowercase();
    for letter in tensors.concat().chars() {
        let is_kept = letter.is_ascii_lowercase() && tensors[3].contains(letter);
        ensure!(
            is_kept || summed.contains(letter.to_ascii_lowercase()),
            "`{letter}` is neither summed nor a lower-case index of D"
        );
    }
    Ok((indices, conjugates))
}

impl Problem {
    /// Its identifier, with the letters `i`, `j` and so on.
    pub fn identifier(&self) -> String {
        let letter = |index: usize| char::from(b'i' + index as u8);
        let tensor = |name: TensorName| {
            let letters = self.axes(name).into_iter().map(|index| {
                match index.checked_sub(self.rank()).map(|it| self.indices.bound[it]) {
                    Some(it) if it.mirrored[name as usize] => letter(index).to_ascii_uppercase(),
                    _ => letter(index),
                }
            });
            let conjugate = self.tensor(name).conjugate.then_some('C');
            format!("_{name}{}", String::from_iter(letters.chain(conjugate)))
        };
        let summed: String = (self.rank()..self.sizes.len()).map(letter).collect();
        format!("Contraction_{summed}{}", TensorName::ALL.map(tensor).concat())
    }
}
