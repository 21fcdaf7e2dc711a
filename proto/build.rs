//! Generates the gRPC code. protox parses the contract, so no `protoc` is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=tiphys");
    let files = protox::compile(["tiphys/v1/coordinator.proto"], ["."])?;
    Ok(tonic_prost_build::configure().compile_fds(files)?)
}
