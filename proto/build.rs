//! Generates the gRPC code with a compiler written in Rust, so building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=drover");
    let mut sources = Vec::new();
    for entry in std::fs::read_dir("drover/v1")? {
        sources.push(entry?.path());
    }
    sources.retain(|path| path.extension().is_some_and(|end| end == "proto"));
    sources.sort();
    let files = protox::compile(sources, ["."])?;
    // Records and journals hold these messages as JSON; a field added later reads as its default.
    tonic_prost_build::configure()
        .btree_map(".")
        .type_attribute(".", "#[derive(serde::Serialize, serde::Deserialize)]")
        .message_attribute(".", "#[serde(default)]")
        .skip_debug(
            ["drover.v1.Assignment", "drover.v1.LocalValue", "drover.v1.JoinToken"]
                .map(|name| format!(".{name}")),
        )
        .compile_fds(files)?;
    Ok(())
}
