//! MIGraphX's syntax for sizes: `@name` followed by words, and JSON whose keys need no quotes.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::usage::Misuse;
use crate::onnx::Extent;

/// Splits `@x 1 3 @y 8` at the names, and parses the words that follow each.
pub fn named<T>(
    flag: &str,
    words: &[String],
    parse: impl Fn(&[String]) -> Result<T, String>,
) -> Result<BTreeMap<String, T>, Misuse> {
    let groups = words.chunk_by(|_, next| !next.starts_with('@'));
    groups
        .map(|group| {
            let first = &group[0];
            let name = first.strip_prefix('@').ok_or_else(|| {
                Misuse(format!("{flag} {first}: each name starts with @, as in `{flag} @name ...`"))
            })?;
            let value =
                parse(&group[1..]).map_err(|why| Misuse(format!("{flag} {first}: {why}")))?;
            Ok((name.to_owned(), value))
        })
        .collect()
}

/// Plain sizes, a word each.
pub fn sizes(words: &[String]) -> Result<Vec<Extent>, String> {
    let refusal =
        |word| format!("`{word}` is not a size: put spaces between them, as in 1 3 64 64");
    let size = |word: &String| word.parse().map_err(|_| refusal(word.clone()));
    words.iter().map(|word| size(word).map(Extent::Fixed)).collect()
}

/// `128` or `{min:1,max:8,optimals:[2]}`.
pub fn extent(text: &str) -> Result<Extent, String> {
    relaxed_json::<Written>(text, "a size, or a range such as {min:1,max:8,optimals:[2]}")?
        .checked()
}

/// `[{min:1,max:8},3,64,64]`.
pub fn extents(text: &str) -> Result<Vec<Extent>, String> {
    let list: Vec<Written> = relaxed_json(text, "a list such as [{min:1,max:8},3,64,64]")?;
    list.into_iter().map(Written::checked).collect()
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
enum Written {
    Size(usize),
    Range {
        min: usize,
        max: usize,
        #[serde(default)]
        optimals: Vec<usize>,
    },
}

impl Written {
    fn checked(self) -> Result<Extent, String> {
        match self {
            Self::Size(size) => Ok(Extent::Fixed(size)),
            Self::Range { min, max, optimals } => {
                Extent::between(min, max, optimals).map_err(|error| error.to_string())
            }
        }
    }
}

fn relaxed_json<T: for<'a> Deserialize<'a>>(text: &str, expected: &str) -> Result<T, String> {
    let bare = text.replace(['"', '\''], "");
    let quote = |text: String, key: &&str| text.replace(key, &format!("\"{key}\""));
    let json = ["min", "max", "optimals"].iter().fold(bare, quote);
    serde_json::from_str(&json).map_err(|_| format!("`{text}` is not {expected}"))
}
