//! Generates the gRPC code with a compiler written in Rust, so building needs no `protoc`.

/// Text in which releases up to 0.2 stored URLs whole.
const PROSE: &str = r#"#[serde(deserialize_with = "crate::web_url::read_without_credentials")]"#;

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
        .field_attribute(".drover.v1.Failure.message", PROSE)
        .field_attribute(
            ".drover.v1.Failure.output",
            r#"#[serde(skip_serializing_if = "Vec::is_empty")]"#,
        )
        .field_attribute(".drover.v1.Report.detail", PROSE)
        .skip_debug(
            ["Assignment", "LocalValue", "JoinToken", "Readiness"]
                .map(|name| format!(".drover.v1.{name}")),
        )
        .enum_attribute(".drover.v1.Readiness.Kind", "#[derive(Debug)]")
        .compile_fds(files)?;
    Ok(())
}
