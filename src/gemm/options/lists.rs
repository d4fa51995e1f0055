//! The values of options that are more than a word.

use std::str::FromStr;

use crate::gemm::{BatchIndex, BoundIndex, FreeIndex, ZeroPad};
use crate::{Error, Result};

/// Numbers between commas, with or without brackets around them.
pub fn numbers<T: FromStr>(text: &str) -> Result<Vec<T>> {
    let number = |word: &str| {
        word.trim().parse().map_err(|_| {
            Error::invalid_input(format!(
                "`{}` is not a size or a position",
                word.trim().escape_debug()
            ))
        })
    };
    let list = text.trim().trim_matches(['(', ')', '[', ']']).trim();
    list.split_terminator(',').map(number).collect()
}

fn exactly<const N: usize>(text: &str, form: &str) -> Result<[usize; N]> {
    let wrong = |_| {
        Error::invalid_input(format!("`{}` does not have the form {form}", text.escape_debug()))
    };
    numbers(text)?.try_into().map_err(wrong)
}

pub fn free(text: &str) -> Result<FreeIndex> {
    let text = text.to_ascii_lowercase().replace("true", "1").replace("false", "0");
    let [is_a, i, c, d] = exactly(&text, "isA,i,c,d")?;
    Ok(FreeIndex { is_a: is_a != 0, i, c, d })
}

pub fn batch(text: &str) -> Result<BatchIndex> {
    exactly(text, "a,b,c,d").map(|[a, b, c, d]| BatchIndex { a, b, c, d })
}

pub fn bound(text: &str) -> Result<BoundIndex> {
    exactly(text, "a,b").map(|[a, b]| BoundIndex { a, b, mirrored: [false; 2] })
}

pub fn zero_pads(text: &str) -> Result<Vec<ZeroPad>> {
    let pad = |group| {
        let [anchor, bound, leading, trailing] = exactly(group, "anchor,summed,leading,trailing")?;
        Ok(ZeroPad { anchor, bound, leading, trailing })
    };
    text.split(';').filter(|group| !group.trim().is_empty()).map(pad).collect()
}

/// Whether a list of operations conjugates.
pub fn conjugates(text: &str) -> Result<bool> {
    let operation = |odd: bool, word: &str| match &*word.trim().to_ascii_lowercase() {
        "" | "none" => Ok(odd),
        "complexconjugate" | "conjugate" => Ok(!odd),
        _ => Err(Error::invalid_input("the only operation is ComplexConjugate")),
    };
    text.split(',').try_fold(false, operation)
}
