//! `perf --report`: the figures as JSON, or as a page that holds that JSON and draws it.

mod roof;

use std::path::Path;

use anyhow::Result;
pub use roof::Roof;
use serde::Serialize;

use crate::file;

const PAGE: &str = include_str!("page.html");
const SCRIPT: &str = include_str!("page.js");

/// Times are in milliseconds. `docs/cli.md` describes the fields.
#[derive(Serialize)]
pub struct Report<'a> {
    pub model: String,
    pub target: String,
    pub device: String,
    pub iterations: u32,
    pub batch: usize,
    pub total_ms: f64,
    /// The least, the median, the 90th, 95th and 99th percentiles, and the greatest.
    pub percentiles_ms: std::collections::BTreeMap<usize, f64>,
    pub roof: Roof,
    pub steps: Vec<Step<'a>>,
    pub timeline: Vec<Execution>,
}

#[derive(Serialize)]
pub struct Step<'a> {
    pub name: &'a str,
    pub text: &'a str,
    pub onnx_nodes: serde_json::Value,
    pub ms: f64,
    pub flops: u64,
    pub bytes: u64,
}

#[derive(Serialize)]
pub struct Execution {
    pub step: usize,
    pub start_ms: f64,
    pub ms: f64,
}

#[derive(Clone)]
pub struct Destination {
    path: std::path::PathBuf,
    is_page: bool,
}

impl Destination {
    pub fn parse(word: &str) -> Result<Self, String> {
        let extension = Path::new(word).extension().unwrap_or_default().to_ascii_lowercase();
        match extension.to_str() {
            Some(known @ ("json" | "html" | "htm")) => {
                Ok(Self { path: word.into(), is_page: known != "json" })
            }
            _ => Err("the name must end in .json or .html".into()),
        }
    }

    pub fn write(&self, report: &Report) -> Result<()> {
        let json = serde_json::to_string_pretty(report)?;
        let text = match self.is_page {
            // Without a `<`, no name in the model can end the element that holds the data.
            true => PAGE
                .replace("{{script}}", SCRIPT)
                .replace("{{data}}", &json.replace('<', "\\u003c")),
            false => json + "\n",
        };
        Ok(file::replace(&self.path, |out| out.write_all(text.as_bytes()))?)
    }
}
