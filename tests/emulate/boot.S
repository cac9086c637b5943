// The firmware's first instructions: from reset to 64-bit mode, with the first GiB mapped and AVX-512 switched on.
// There is no interrupt table, so an illegal instruction or a stray address stops the machine.

        .set kPageTables, 0x1000
        .set kFirmwareStack, 0x90000
        .set kCode, 8
        .set kData, 16

        .section .reset, "ax"
        .code16
        ljmp $0xF000, $0

        .section .start, "ax"
start:  cli
        movl $kPageTables + 0x1003, kPageTables
        movl $kPageTables + 0x2003, kPageTables + 0x1000
        mov $kPageTables + 0x2000, %di
        mov $0x83, %eax                 // present, writable, 2 MiB
1:      mov %eax, (%di)
        add $0x200000, %eax
        add $8, %di
        cmp $kPageTables + 0x3000, %di
        jne 1b
        mov $kPageTables, %eax
        mov %eax, %cr3
        mov $0x40620, %eax              // PAE, OSFXSR, OSXMMEXCPT, OSXSAVE
        mov %eax, %cr4
        mov $0xC0000080, %ecx           // EFER: long mode and SYSCALL
        mov $0x101, %eax
        xor %edx, %edx
        wrmsr
        lgdtl %cs:(segments_pointer - start)
        mov $0x80000033, %eax           // paging, protection and the FPU
        mov %eax, %cr0
        ljmpl $kCode, $long_mode

        .code64
long_mode:
        mov $kData, %eax
        mov %eax, %ss
        mov $kFirmwareStack, %esp
        xor %ecx, %ecx                  // XCR0: x87, SSE, AVX and the three parts of AVX-512
        xor %edx, %edx
        mov $0xE7, %eax
        xsetbv
        mov $0xC0000082, %ecx           // LSTAR: where SYSCALL goes
        mov $on_syscall, %eax
        wrmsr
        mov $0xC0000081, %ecx           // STAR: its segments
        xor %eax, %eax
        mov $kCode, %edx
        wrmsr
        call boot

// The program runs at the firmware's own privilege, so returning is a jump.
on_syscall:
        lea -128(%rsp), %rsp            // past the caller's red zone
        .irp register, rcx, rdi, rsi, rdx, r8, r9, r10
        push %\register
        .endr
        mov %rax, %rcx
        call system_call
        .irp register, r10, r9, r8, rdx, rsi, rdi, rcx
        pop %\register
        .endr
        lea 128(%rsp), %rsp
        jmp *%rcx

        .balign 8
segments:
        .quad 0, 0x00209B0000000000, 0x0000930000000000
segments_pointer:
        .word 23
        .long segments
