fn main() -> std::process::ExitCode {
    gpulb::cli::main()
}
