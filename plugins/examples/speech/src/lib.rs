//! The audio operators as a plugin, for pipelines. The program in `main.rs` compiles them in.

mod audio;

opweave_plugin::export_plugin!("audio", audio::set_up);
