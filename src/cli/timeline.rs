//! One run as a timeline in the Trace Event format, which Perfetto and Chrome open.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use crate::exec::StepProfile;
use crate::file;
use crate::target::StepInfo;

pub fn write(path: &Path, steps: &[StepInfo], run: &[StepProfile]) -> Result<()> {
    let slice = |execution: &StepProfile| {
        let step = &steps[execution.step];
        json!({
            "name": step.name,
            "ph": "X",
            "pid": 1,
            "tid": 1,
            "ts": execution.start.as_secs_f64() * 1e6,
            "dur": execution.duration.as_secs_f64() * 1e6,
            "args": {
                "instruction": step.text,
                "onnx_nodes": super::render::origins_json(&step.origins),
                "flops": execution.flops,
                "bytes": execution.bytes,
            },
        })
    };
    let trace = json!({ "traceEvents": Vec::from_iter(run.iter().map(slice)) });
    Ok(file::replace(path, |out| Ok(serde_json::to_writer(out, &trace)?))?)
}
