//! A node's `/proc/cpuinfo`.

use crate::layout::NodeSpec;

const V2: &str = "fpu tsc msr pae cx8 apic cmov mmx fxsr sse sse2 ht syscall nx lm pni ssse3 cx16 sse4_1 sse4_2 popcnt aes lahf_lm";
const V3: &str = "fma movbe xsave avx f16c abm bmi1 avx2 bmi2";
const V4: &str = "avx512f avx512dq avx512cd avx512bw avx512vl";

/// The word for `cpu=`, the model name, and the flags. The first is the default.
const MODELS: [(&str, &str, &[&str]); 4] = [
    ("icelake", "Intel(R) Xeon(R) Gold 6338 CPU @ 2.00GHz", &[V2, V3, V4, "vmx"]),
    ("broadwell", "Intel(R) Xeon(R) CPU E5-2680 v4 @ 2.40GHz", &[V2, V3, "vmx"]),
    ("westmere", "Intel(R) Xeon(R) CPU           X5670  @ 2.93GHz", &[V2, "vmx"]),
    ("milan", "AMD EPYC 7543 32-Core Processor", &[V2, V3, "svm sse4a"]),
];

/// A model that is not listed is its own name, with the default's flags.
pub fn info(spec: &NodeSpec) -> String {
    let [(default, _, usual), ..] = MODELS;
    let word = spec.cpu.as_deref().unwrap_or(default);
    let (_, name, flags) =
        MODELS.into_iter().find(|it| it.0 == word).unwrap_or((word, word, usual));
    let vendor = if name.starts_with("AMD") { "AuthenticAMD" } else { "GenuineIntel" };
    let (cores, flags) = (spec.cores, flags.join(" "));
    let processor = |number| {
        format!(
            "processor\t: {number}\nvendor_id\t: {vendor}\nmodel name\t: {name}\nphysical id\t: 0\n\
             cpu cores\t: {cores}\nflags\t\t: {flags}\n\n"
        )
    };
    (0..cores).map(processor).collect()
}
