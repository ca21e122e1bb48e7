//! The levels that the processor has, and the one that the process uses.

use std::sync::OnceLock;

use opweave_plugin::{Error, Result, ensure};

#[cfg(target_arch = "aarch64")]
use super::neon::{Neon, NeonDot};
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::{
    avx2::Avx2,
    avx512::{Avx512, Vnni},
};

/// A set of instructions that the processor has, perhaps with those for dot products of bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Level {
    Portable(Portable<4>),
    /// The shape of AVX-512, so that any machine can test the loops at that width.
    #[cfg(test)]
    Emulated(Portable<16>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512, Option<Vnni>),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon, Option<NeonDot>),
}

/// The instruction sets of this architecture, from the best down.
pub const SIMD_NAMES: &[&str] = match cfg!(target_arch = "aarch64") {
    true => &["neon", "scalar"],
    false => &["avx512", "avx2", "scalar"],
};

/// One for the process, since packed weights suit only the level that packed them.
static IN_USE: OnceLock<Level> = OnceLock::new();

impl Level {
    #[cfg(test)]
    pub(crate) const EMULATED: Self = Self::Emulated(Portable);

    /// The one that the process uses.
    #[inline]
    pub(crate) fn new() -> Self {
        *IN_USE.get_or_init(|| Self::all()[0])
    }

    /// All that the processor has, from the best down.
    pub(crate) fn all() -> Vec<Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().zip(Vnni::detect()).map(|(it, vnni)| Self::Avx512(it, Some(vnni))),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(|it| Self::Avx512(it, None)),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().zip(NeonDot::detect()).map(|(it, dot)| Self::Neon(it, Some(dot))),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(|it| Self::Neon(it, None)),
            Some(Self::Portable(Portable)),
        ];
        levels.into_iter().flatten().collect()
    }

    fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(..) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(..) => "neon",
            _ => "scalar",
        }
    }

    /// The best one that is not above the level with this name.
    pub(super) fn at_most(name: &str) -> Result<Self> {
        let allowed = SIMD_NAMES
            .iter()
            .position(|&known| known == name)
            .map_or(&[][..], |at| &SIMD_NAMES[at..]);
        let level = Self::all().into_iter().find(|level| allowed.contains(&level.name()));
        level.ok_or_else(|| Error::invalid("that is for another kind of processor"))
    }
}

/// Keeps the operators to the instructions with this name, or to lesser ones: `avx512`, `avx2`,
/// `neon` or `scalar`. It holds for the process, and fails once they have used other instructions.
pub fn limit_simd(name: &str) -> Result<()> {
    let level = Level::at_most(name)?;
    let in_use = *IN_USE.get_or_init(|| level);
    ensure!(in_use == level, "this process already uses {}", in_use.name());
    Ok(())
}

/// Describes the instructions that the operators use, and settles them if nothing has.
pub fn simd_in_use() -> &'static str {
    match Level::new() {
        #[cfg(target_arch = "x86_64")]
        Level::Avx512(_, Some(_)) => "avx512, with VNNI",
        #[cfg(target_arch = "aarch64")]
        Level::Neon(_, Some(_)) => "neon, with dot products",
        level => level.name(),
    }
}

/// Evaluates an expression with the instructions of a [`Level`], given as a [`Simd`](super::Simd).
macro_rules! dispatch {
    ($level:expr, $simd:pat => $body:expr) => {
        match $level {
            $crate::simd::Level::Portable(it) => $crate::simd::dispatch!(@Simd it, $simd => $body),
            #[cfg(test)]
            $crate::simd::Level::Emulated(it) => $crate::simd::dispatch!(@Simd it, $simd => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx2(it) => $crate::simd::dispatch!(@Simd it, $simd => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx512(it, _) => $crate::simd::dispatch!(@Simd it, $simd => $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Level::Neon(it, _) => $crate::simd::dispatch!(@Simd it, $simd => $body),
        }
    };
    (@$trait:ident $it:ident, $simd:pat => $body:expr) => {
        $crate::simd::$trait::vectorize($it, #[inline(always)] || {
            let $simd = $it;
            $body
        })
    };
}
pub(crate) use dispatch;

/// The same, given as a [`Dot`](super::Dot).
macro_rules! dispatch_dot {
    ($level:expr, $dot:pat => $body:expr) => {
        match $level {
            $crate::simd::Level::Portable(it) => $crate::simd::dispatch!(@Dot it, $dot => $body),
            #[cfg(test)]
            $crate::simd::Level::Emulated(it) => $crate::simd::dispatch!(@Dot it, $dot => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx2(it) => $crate::simd::dispatch!(@Dot it, $dot => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx512(it, None) => $crate::simd::dispatch!(@Dot it, $dot => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx512(_, Some(it)) => $crate::simd::dispatch!(@Dot it, $dot => $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Level::Neon(it, None) => $crate::simd::dispatch!(@Dot it, $dot => $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Level::Neon(_, Some(it)) => $crate::simd::dispatch!(@Dot it, $dot => $body),
        }
    };
}
pub(crate) use dispatch_dot;
