mod cli;

fn main() -> std::process::ExitCode {
    hipwright::target::gpu::compiler::serve_if_worker();
    cli::main()
}
