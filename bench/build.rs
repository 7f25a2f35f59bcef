//! Has the linker send this program's calls of blst through `src/mesh/stand_in.rs`. No other program is linked so.

const WRAPPERS: &str = include_str!("src/mesh/stand_in.rs");

fn main() {
    println!("cargo::rerun-if-changed=src/mesh/stand_in.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        for name in WRAPPERS.lines().filter_map(|line| line.trim().strip_prefix("fn blst_")?.split('(').next()) {
            println!("cargo::rustc-link-arg-bins=-Wl,--wrap=blst_{name}");
        }
    }
}
