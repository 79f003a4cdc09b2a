//! Generates the server side of Terraform's plugin protocol.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=protocol");
    let files = protox::compile(["provider.proto", "controller.proto"], ["protocol"])?;
    tonic_prost_build::configure().build_client(false).compile_fds(files)?;
    Ok(())
}
