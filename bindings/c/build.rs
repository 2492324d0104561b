//! Gives the shared library the name under which it is installed. The number changes only if the ABI breaks.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libsirtaki.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}
