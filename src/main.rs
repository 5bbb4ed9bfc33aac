/// It takes about a tenth off the cost of a gRPC call. Its options are in `.cargo/config.toml`.
/// Only on x86-64: jemalloc fixes the page size when it is built, and Arm hosts differ in that.
#[cfg(target_arch = "x86_64")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> std::process::ExitCode {
    gpulb::cli::main()
}
