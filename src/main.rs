use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    if cfg!(target_os = "linux") && env::var_os("XDG_RUNTIME_DIR").is_none() {
        // Without that folder, Mesa's Vulkan layer prints an error as it looks for a display,
        // unless it is given a socket's whole path.
        // SAFETY: no other thread exists yet.
        unsafe { env::set_var("WAYLAND_DISPLAY", "/dev/null") };
    }
    hipwright::target::gpu::compiler::serve_if_worker();
    hipwright::cli::main(env::args_os().collect()).into()
}
