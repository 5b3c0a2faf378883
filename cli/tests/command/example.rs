//! The example that sends a model to a second process.

use std::path::PathBuf;
use std::process::Command;

use safetensors::tensor::{Dtype, TensorView};
use sha2::{Digest, Sha256};
use softverbs_tests::{output_of, softverbs};

use crate::support::{ended, in_repository};
use crate::tools::assert_says;

/// A plain `cargo test` builds it, but one that names its targets does not.
fn example() -> PathBuf {
    let example = softverbs().with_file_name("examples/safetensors");
    if !example.exists() {
        let mut build = Command::new(env!("CARGO"));
        build.current_dir(in_repository("cli"));
        build.args(["build", "--example", "safetensors"]);
        output_of(build.args((!cfg!(debug_assertions)).then_some("--release")));
    }
    example
}

#[test]
fn a_model_crosses_a_lossy_link_and_a_damaged_file_is_refused() {
    let bytes = Vec::from_iter(0..251_u8).repeat(9000);
    let shapes = [
        ("embeddings", [500, 1024]),
        ("bias", [1, 384]),
        ("empty", [0, 4]),
        ("layer.0.weight", [300, 301]),
    ];
    let views = shapes.map(|(name, [rows, columns])| {
        let data = &bytes[name.len()..][..rows * columns * 4];
        let view = TensorView::new(Dtype::F32, vec![rows, columns], data);
        (name, view.unwrap())
    });
    let model = safetensors::serialize(views, None).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &model).unwrap();

    let printed = output_of(Command::new(example()).arg(file.path()));
    let hash = Sha256::digest(&model);
    let hash: String = hash.iter().map(|byte| format!("{byte:02x}")).collect();
    let received = format!("received {hash}");
    assert_says(&printed, &["4 tensors", "ibv + rdma", &received]);

    std::fs::write(&file, &model[..model.len() - 1]).unwrap();
    let ended = ended(Command::new(example()).arg(file.path()));
    assert_eq!(ended.code, Some(1));
    assert_says(&ended.stderr, &[file.path().to_str().unwrap()]);
}
