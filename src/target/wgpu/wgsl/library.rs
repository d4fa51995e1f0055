//! Gathers a kernel's source from the items of WGSL files, as that language has no includes or generics.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use super::value_type;
use crate::DType::{self, *};

const COMMON: &str = include_str!("../../../../kernels/wgsl/common.wgsl");
const INTEGER: &str = include_str!("../../../../kernels/wgsl/integer.wgsl");
const LONG: &str = include_str!("../../../../kernels/wgsl/long.wgsl");
const FLOAT: &str = include_str!("../../../../kernels/wgsl/float.wgsl");
const SINGLE: &str = include_str!("../../../../kernels/wgsl/single.wgsl");
const DOUBLE: &str = include_str!("../../../../kernels/wgsl/double.wgsl");
const ACROSS: &str = include_str!("../../../../kernels/wgsl/across.wgsl");

/// Top-level declarations, by name.
type Items = BTreeMap<String, String>;

static LIBRARY: LazyLock<Items> = LazyLock::new(|| {
    let mut text = [COMMON, SINGLE, DOUBLE].concat();
    for dtype in [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F32, F64] {
        let operations = match dtype {
            Bool => "",
            I64 | U64 => LONG,
            F32 | F64 => FLOAT,
            _ => INTEGER,
        };
        text += &instantiate(operations, dtype);
        for combine in ["add", "mul", "min", "max"] {
            text += &instantiate(&ACROSS.replace("COMBINE", combine), dtype);
        }
    }
    items(&text)
});

fn instantiate(template: &str, dtype: DType) -> String {
    let words = [
        ("_TYPE", format!("_{dtype:?}").to_lowercase()),
        ("Value", value_type(dtype).into()),
        ("WIDTH", format!("{}u", 8 * dtype.size())),
        ("IS_SIGNED", dtype.is_signed_integer().to_string()),
        ("BIAS", if dtype == F64 { "1023" } else { "127" }.into()),
        ("TERMS", if dtype == F64 { "20" } else { "8" }.into()),
    ];
    words.iter().fold(template.into(), |text, (word, meaning)| text.replace(word, meaning))
}

fn identifiers(text: &str) -> impl Iterator<Item = &str> {
    let code = text.lines().filter_map(|line| line.split("//").next());
    code.flat_map(|line| line.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'))
}

/// An item starts in the first column, and goes on over indented lines and a closing brace.
fn items(text: &str) -> Items {
    let mut all: Vec<(&str, String)> = Vec::new();
    for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with("//")) {
        if !line.starts_with([' ', '}']) {
            let name = line.split_once(' ').and_then(|(_, rest)| identifiers(rest).next());
            all.push((name.unwrap_or_default(), String::new()));
        }
        if let Some((_, item)) = all.last_mut() {
            item.extend([line, "\n"]);
        }
    }
    all.into_iter().map(|(name, item)| (name.into(), item)).collect()
}

/// The items that some code reaches.
pub struct Gathered {
    pub text: String,
    names: BTreeSet<String>,
}

impl Gathered {
    /// Looks in `own`, and then in the library. `constants` give the bounds of unrolled loops.
    pub fn new(root: &str, own: &str, constants: &BTreeMap<&str, usize>) -> Self {
        let own = items(own);
        let (mut text, mut names) = (String::new(), BTreeSet::new());
        let mut pending: Vec<_> = identifiers(root).collect();
        while let Some(name) = pending.pop() {
            if !names.insert(name) {
                continue;
            }
            if let Some(item) = own.get(name).or_else(|| LIBRARY.get(name)) {
                pending.extend(identifiers(item));
                text += &unroll(&item.lines().collect::<Vec<_>>(), constants);
            }
        }
        Self { text, names: names.into_iter().map(String::from).collect() }
    }

    pub fn uses(&self, name: &str) -> bool {
        self.names.contains(name)
    }
}

/// Writes out each `for (var i = 0; i < COUNT; i++) { // unrolled`.
fn unroll(mut lines: &[&str], constants: &BTreeMap<&str, usize>) -> String {
    let mut text = String::new();
    while let [line, rest @ ..] = lines {
        lines = rest;
        let head = line.strip_suffix("{ // unrolled").unwrap_or_default();
        let words: Vec<_> = identifiers(head).filter(|word| !word.is_empty()).collect();
        let ["for", "var", counter, "0", _, count, _] = words[..] else {
            text.extend([line, "\n"]);
            continue;
        };
        let indent = &line[..line.len() - line.trim_start().len()];
        let length = rest.iter().take_while(|line| line.strip_prefix(indent) != Some("}")).count();
        let body = unroll(&rest[..length], constants);
        for value in 0..count.parse().unwrap_or_else(|_| constants[count]) {
            text +=
                &format!("{indent}{{\n{indent}  const {counter} = {value};\n{body}{indent}}}\n");
        }
        lines = &rest[length + 1..];
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_root_reaches_is_gathered() {
        let own = "fn a() {\n  b(); // not c\n}\nconst b = ceil_div(1, 2);\nfn c() {}\n";
        let gathered = Gathered::new("a();", own, &BTreeMap::new());
        let defined: Vec<_> = items(&gathered.text).into_keys().collect();
        assert_eq!(defined, ["a", "b", "ceil_div"]);
    }

    #[test]
    fn nested_loops_unroll() {
        let lines = [
            "for (var i = 0; i < N; i++) { // unrolled",
            "  for (var j = 0; j < 3; j++) { // unrolled",
            "    work(i, j);",
            "  }",
            "}",
            "after();",
        ];
        let text = unroll(&lines, &[("N", 2)].into());
        let counts = ["work", "const j = 2", "const i", "after"].map(|it| text.matches(it).count());
        assert_eq!(counts, [6, 2, 2, 1]);
    }
}
