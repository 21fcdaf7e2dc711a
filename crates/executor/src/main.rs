//! The executor as a program of its own, for the image.

fn main() -> std::process::ExitCode {
    tiphys_executor::main(std::env::args_os().skip(1))
}
