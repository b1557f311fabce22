fn main() -> std::process::ExitCode {
    pgmi::main()
}
