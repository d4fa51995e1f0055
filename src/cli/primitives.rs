//! `op`: the primitives that `read` prints.

use std::io::Write;

use anyhow::Result;
use serde_json::json;

use super::usage::Misuse;

/// Names, and the attributes that each of them has.
const PRIMITIVES: &[(&str, &[&str])] = &[
    ("@literal @param @return", &[]),
    ("abs acos acosh add and asin asinh atan atanh ceil cos cosh div equal erf exp expm1", &[]),
    ("floor gelu less less_equal log log1p max min mul neg not or pow rem round select", &[]),
    ("shift_left shift_right sigmoid sin sinh sqrt sub tan tanh xor", &[]),
    ("bitcast convert", &["type"]),
    ("iota size", &["size"]),
    ("broadcast reshape", &["shape"]),
    ("transpose", &["permutation"]),
    ("slice", &["starts", "steps", "lengths"]),
    ("pad", &["amounts", "fill"]),
    ("concat gather scan_max scan_min scan_product scan_sum", &["axis"]),
    ("reduce_max reduce_min reduce_product reduce_sum", &["axes"]),
    (
        "window_max window_min window_product window_sum",
        &["window", "strides", "dilations", "padding"],
    ),
    ("dot packed_dot hip::copy_from_gpu hip::copy_to_gpu", &[]),
    ("convolution", &["strides", "dilations", "padding", "groups"]),
    ("scatter", &["axis", "combine"]),
    ("sort", &["axis", "descending"]),
    ("nonzero", &["count"]),
    ("bind_sizes", &["symbols"]),
    ("attention", &["scale", "zero_empty_rows"]),
    ("if", &["then", "otherwise"]),
    ("loop", &["body", "carried"]),
];

#[derive(clap::Args)]
pub struct Primitives {
    /// Print this one's attributes, as JSON
    #[arg(required_unless_present = "list")]
    name: Option<String>,
    /// Print every name
    #[arg(short, long, conflicts_with = "name")]
    list: bool,
}

impl Primitives {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        let each = |&(names, attributes): &(&'static str, _)| {
            names.split(' ').map(move |name| (name, attributes))
        };
        let all =
            std::collections::BTreeMap::<_, &[&str]>::from_iter(PRIMITIVES.iter().flat_map(each));
        let Some(name) = &self.name else {
            return Ok(all.keys().try_for_each(|name| writeln!(out, "{name}"))?);
        };
        let unknown = || Misuse(format!("there is no primitive {name:?}: `op --list` prints them"));
        let attributes = all.get(&**name).ok_or_else(unknown)?;
        Ok(writeln!(out, "{:#}", json!({ "name": name, "attributes": attributes }))?)
    }
}
