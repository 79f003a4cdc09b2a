//! Generates the messages that the parsers fill, without the gRPC code around them.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=../proto/drover");
    let files = protox::compile(["drover/v1/inventory.proto"], ["../proto"])?;
    Ok(prost_build::Config::new().btree_map(["."]).compile_fds(files)?)
}
