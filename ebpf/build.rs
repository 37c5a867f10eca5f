//! Compiles the XDP filter with clang.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src/filter.c");
    println!("cargo::rerun-if-env-changed=CLANG");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let big_endian = env::var("CARGO_CFG_TARGET_ENDIAN").is_ok_and(|endian| endian == "big");
    let object = format!("{}/filter.o", env::var("OUT_DIR").expect("Cargo sets OUT_DIR"));
    // -g emits the BTF that describes the maps.
    let status = Command::new(&clang)
        .args(["-target", if big_endian { "bpfeb" } else { "bpfel" }])
        .args(["-O2", "-g", "-fdebug-compilation-dir=.", "-Wall", "-Wextra", "-Werror"])
        .args(["-c", "src/filter.c", "-o", &object])
        .status()
        .unwrap_or_else(|error| panic!("cannot run {clang} ({error}): install it, or set CLANG"));
    assert!(status.success(), "{clang} could not compile the XDP filter");
}
