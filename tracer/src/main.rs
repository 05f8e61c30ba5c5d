//! The `tracer` command.

fn main() -> std::process::ExitCode {
    tracer::run_command_line()
}
