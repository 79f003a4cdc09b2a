//! Sets `cfg(tofu)` if OpenTofu is on the path, so that the tests otherwise show as ignored.
//! They have a package of their own because a changed path builds it again.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(tofu)");
    println!("cargo::rerun-if-env-changed=PATH");
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).map(|dir| dir.join("tofu")).find(|it| it.is_file());
    if found.is_some() {
        println!("cargo::rustc-cfg=tofu");
    }
    // For a file that is missing, Cargo looks again at each build.
    println!("cargo::rerun-if-changed={}", found.unwrap_or("tofu".into()).display());
}
