//! Options as pairs of strings, which is how ONNX Runtime gives them to a provider.

use std::str::FromStr;
use std::time::Duration;

use crate::interrupt::Limit;
use crate::onnx::{Extent, ImportOptions};
use crate::target::gpu::driver::Device;
use crate::target::{CompileOptions, Precision, Target};
use crate::{Error, Result, cache};

/// What a provider's options ask for. `docs/onnxruntime.md` lists them.
#[derive(Clone)]
pub struct Settings {
    pub target: Target,
    /// It holds the ranges of the warm-up.
    pub import: ImportOptions,
    pub warms_up: bool,
    pub timeout: Option<Duration>,
    /// The keys that mean nothing here.
    pub unknown: Vec<String>,
    options: CompileOptions,
}

impl Settings {
    /// Reads the pairs in order. The cache folder and the memory cap then hold for the whole process.
    pub fn new(target: Target, pairs: &[(String, String)]) -> Result<Self> {
        let (import, options) = Default::default();
        let mut settings =
            Self { target, import, warms_up: false, timeout: None, unknown: Vec::new(), options };
        let mut cap = None;
        for (key, value) in pairs {
            settings
                .set(key, value, &mut cap)
                .map_err(|error| error.at(format!("option `{key}`")))?;
        }
        if let (Some(bytes @ 1..), Target::Gpu) = (cap, settings.target) {
            Device::open(settings.options.device)?.limit_memory(bytes);
        }
        Ok(settings)
    }

    fn set(&mut self, key: &str, value: &str, cap: &mut Option<usize>) -> Result<()> {
        let options = &mut self.options;
        let mut narrow = |precision| {
            switch(value)
                .map(|on| options.precision = if on { precision } else { options.precision })
        };
        match key {
            "fp16" | "migraphx_fp16_enable" | "trt_fp16_enable" => narrow(Precision::F16)?,
            "bf16" | "migraphx_bf16_enable" | "trt_bf16_enable" => narrow(Precision::BF16)?,
            "target" => self.target = value.parse()?,
            "device_id" => options.device = number(value)?,
            "threads" => options.threads = Some(number(value)?).filter(|&threads| threads > 0),
            "migraphx_exhaustive_tune" => options.exhaustive_tune = switch(value)?,
            "tuning" => {
                (options.skip_tuning, options.exhaustive_tune) = match value {
                    "off" => (true, false),
                    "quick" => (false, false),
                    "exhaustive" => (false, true),
                    _ => return Err(not(value, "off, quick or exhaustive")),
                }
            }
            "cache_dir" | "migraphx_model_cache_dir" if value.is_empty() => {}
            "cache_dir" | "migraphx_model_cache_dir" => cache::set_folder(value.into()),
            "gpu_mem_limit" | "migraphx_mem_limit" => *cap = Some(number(value)?),
            "timeout_ms" => {
                self.timeout =
                    Some(Duration::from_millis(number(value)?)).filter(|it| !it.is_zero())
            }
            "warm_up" if value.contains('=') => {
                self.import.dim_params =
                    value.split(',').map(named_range).collect::<Result<_>>()?;
                self.warms_up = true;
            }
            "warm_up" => self.warms_up = switch(value)?,
            _ => self.unknown.push(key.into()),
        }
        Ok(())
    }

    /// A model's options with these in force. A saved program keeps its precision unless one was named.
    pub fn applied_to(&self, base: CompileOptions) -> CompileOptions {
        let CompileOptions { precision, device, threads, skip_tuning, exhaustive_tune, .. } =
            self.options;
        let precision = if precision == Precision::Original { base.precision } else { precision };
        CompileOptions {
            precision,
            device,
            threads,
            skip_tuning,
            exhaustive_tune,
            offload_copy: true,
            ..base
        }
    }
}

/// Does `work` within `timeout`, if there is one.
pub fn within<T>(timeout: Option<Duration>, work: impl FnOnce() -> T) -> T {
    match timeout {
        Some(time) => Limit::after(time).apply(work),
        None => work(),
    }
}

fn not(value: &str, expected: &str) -> Error {
    Error::invalid_input(format!("{value:?} is not {expected}"))
}

fn number<T: FromStr>(value: &str) -> Result<T> {
    value.trim().parse().map_err(|_| not(value, "a whole number"))
}

fn switch(value: &str) -> Result<bool> {
    match &*value.to_lowercase() {
        "1" | "true" => Ok(true),
        "0" | "false" => Ok(false),
        _ => Err(not(value, "1, 0, true or false")),
    }
}

fn named_range(text: &str) -> Result<(String, Extent)> {
    let malformed = || not(text, "a range such as batch=1:8");
    let (name, range) = text.rsplit_once('=').ok_or_else(malformed)?;
    let (min, max) = range.split_once(':').unwrap_or((range, range));
    Ok((name.trim().into(), Extent::between(number(min)?, number(max)?, Vec::new())?))
}
