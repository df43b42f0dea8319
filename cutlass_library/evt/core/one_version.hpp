// Stops the linker where objects come from two versions of evt. Their inline functions have the
// same names, and it would keep just one of each.
#pragma once

// Generated files define EVT_VERSION.
#if defined(EVT_VERSION) && defined(__ELF__) && !defined(__CUDA_ARCH__)

#define EVT_QUOTE(text) #text
#define EVT_GROUP_OF(version) "evt_version_" EVT_QUOTE(version)
#define EVT_GROUP EVT_GROUP_OF(EVT_VERSION)
#define EVT_LABEL(name) ".globl " name "\n.hidden " name "\n" name ":\n"

// The linker keeps one section for each version, and so finds the first label twice if there are
// two. Version 0.1 has no such section, but its thread-local `evt::last_error` clashes with the
// second label. Link-time optimisation joins the assembly of all objects, hence the condition.
asm(".ifndef " EVT_GROUP "\n"
    ".pushsection .rodata.emit_all_kernels_with_one_version_of_evt, \"aG\", %progbits, " EVT_GROUP
    ", comdat\n" EVT_GROUP ":\n"
    EVT_LABEL("emit_all_kernels_with_one_version_of_evt")
    EVT_LABEL("_ZN3evt10last_errorE")
    ".byte 0\n.popsection\n.endif");

#undef EVT_QUOTE
#undef EVT_GROUP_OF
#undef EVT_GROUP
#undef EVT_LABEL

#endif
