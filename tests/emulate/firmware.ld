/* A 64 KiB ROM at the top of the first MiB, whose last 16 bytes are where the CPU starts. */
OUTPUT_FORMAT(binary)
SECTIONS {
  .bss 0x10000 (NOLOAD) : { *(.bss*) }
  .text 0xF0000 : { *(.start) *(.text*) *(.rodata*) }
  .reset 0xFFFF0 : { *(.reset) . = 16; }
  /DISCARD/ : { *(*) }
}
