use std::process::ExitCode;

fn main() -> ExitCode {
    hipwright::target::gpu::compiler::serve_if_worker();
    hipwright::cli::main(std::env::args_os().collect()).into()
}
