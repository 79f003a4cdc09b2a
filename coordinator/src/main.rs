// glibc keeps freed memory in each thread's own arena, where it is half of a busy coordinator's size.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    drover::cli::main()
}
