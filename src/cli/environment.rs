//! MIGraphX's environment variables.

use std::env;

pub const SKIP_BENCHMARKING: &str = "MIGRAPHX_SKIP_BENCHMARKING";
pub const ALLCLOSE: &str = "MIGRAPHX_VERIFY_ENABLE_ALLCLOSE";

pub fn is_on(variable: &str) -> bool {
    env::var(variable)
        .is_ok_and(|value| ["1", "true", "yes", "enable", "enabled"].contains(&&*value))
}

/// A script may rely on a variable that means nothing here.
pub fn warn_of_unused() {
    for (name, _) in env::vars_os() {
        let name = name.to_string_lossy();
        if name.starts_with("MIGRAPHX_") && ![SKIP_BENCHMARKING, ALLCLOSE].contains(&&*name) {
            tracing::warn!("{name} has no effect");
        }
    }
}
