//! What a speech model needs before it: samples from a WAV file, windows of them, and their spectra.

mod decode;
mod log_mel;
mod window;

use opweave_plugin::{Plugin, Result};

pub(crate) fn set_up(plugin: &mut Plugin<'_>) -> Result<()> {
    plugin.add(decode::decode())?;
    plugin.add(window::window())?;
    plugin.add(log_mel::log_mel())
}
