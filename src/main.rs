fn main() -> std::process::ExitCode {
    tokenclock::cli::main()
}
