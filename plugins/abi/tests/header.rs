//! Keeps `include/opweave_plugin.h` in step with the Rust types. `UPDATE=1` rewrites it.

use std::path::Path;

use cbindgen::{Config, DocumentationStyle, Language, Style};

const TRAILER: &str = r#"
/* Makes a string struct from a literal, in an initializer. As an argument in C, it takes a cast:
 * (OpweaveStr)OPWEAVE_STR("text"). */
#define OPWEAVE_STR(literal) {(const uint8_t *)(literal), sizeof(literal) - 1}

/* The name of the extension whose table is OpweaveCuda. */
#define OPWEAVE_CUDA_EXTENSION "@CUDA@"
/* The name of the extension whose table is OpweaveContainers. */
#define OPWEAVE_CONTAINERS_EXTENSION "@CONTAINERS@"

#ifdef __cplusplus
extern "C"
#endif
__attribute__((visibility("default")))
OpweaveStatus *opweave_plugin_init(const OpweaveHost *host, OpweaveLoader *loader);

#endif /* OPWEAVE_PLUGIN_H */"#;

fn generate(root: &Path) -> String {
    let rules: String = include_str!("../rules.txt").lines().map(|l| format!(" * {l}\n")).collect();
    let mut config = Config::default();
    (config.language, config.style) = (Language::C, Style::Type);
    config.documentation_style = DocumentationStyle::C99;
    config.no_includes = true;
    config.header = Some(format!(
        "/* The opweave plugin ABI. Generated from the opweave-abi crate.\n *\n{rules} */\n\n\
         #ifndef OPWEAVE_PLUGIN_H\n#define OPWEAVE_PLUGIN_H\n\n#include <stdint.h>"
    ));
    let trailer = TRAILER.replace("@CUDA@", opweave_abi::CUDA_EXTENSION);
    config.trailer = Some(trailer.replace("@CONTAINERS@", opweave_abi::CONTAINERS_EXTENSION));
    config.export.prefix = Some("Opweave".into());
    config.export.include = vec!["PluginInit".into(), "Cuda".into(), "Containers".into()];
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let mut header = Vec::new();
    builder.generate().unwrap().write(&mut header);
    String::from_utf8(header).unwrap().replace("#define Opweave", "#define OPWEAVE_")
}

#[test]
fn the_header_matches_the_rust_types() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (path, header) = (root.join("include/opweave_plugin.h"), generate(root));
    if std::env::var_os("UPDATE").is_some() {
        std::fs::write(&path, &header).unwrap();
    }
    let committed = std::fs::read_to_string(&path).unwrap();
    assert!(committed == header, "run `UPDATE=1 cargo test -p opweave-abi`");
}
