// Just enough of Linux to run one static program on one thread. The disk holds a Header, the program, and then the
// one file that it may open. What it writes, and then its exit code, go to Bochs' standard output.
#include <asm/prctl.h>
#include <elf.h>
#include <errno.h>
#include <stdint.h>
#include <sys/syscall.h>

namespace {

constexpr long kSectorBytes = 512;
// The program is linked at 4 MiB, just above its stack. kImage is where its file is kept.
constexpr long kStack = 4 << 20, kImage = 32 << 20, kHeap = 64 << 20, kMemoryEnd = 512 << 20;
enum Port : uint16_t { kConsole = 0xE9, kDiskData = 0x1F0, kDiskCommand = 0x1F7, kPower = 0x8900 };

struct Header {
    long program_bytes, file_bytes;
    char arguments[kSectorBytes - 2 * sizeof(long)];  // each ends in a zero, and the last in two
} header;

long disk_position, disk_end, heap_end;
char sector[kSectorBytes];

void put(int port, uint8_t byte) { asm volatile("outb %0, %1" : : "a"(byte), "d"(uint16_t(port))); }

void put(int port, const char* text) {
    while (*text) put(port, *text++);
}

void copy(void* to, const void* from, long bytes) {
    asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes) : : "memory");
}

// An ATA read of one sector, by polling.
void read_sector(long number) {
    constexpr uint8_t kByNumber = 0xE0, kRead = 0x20, kBusy = 0x80, kHasData = 0x08;
    put(kDiskData + 6, kByNumber);
    put(kDiskData + 2, 1);
    for (int byte = 0; byte < 3; ++byte) put(kDiskData + 3 + byte, number >> 8 * byte);
    put(kDiskCommand, kRead);
    for (uint8_t status = kBusy; (status & (kBusy | kHasData)) != kHasData;)
        asm volatile("inb %1, %0" : "=a"(status) : "d"(kDiskCommand));
    char* to = sector;
    long words = kSectorBytes / 2;
    asm volatile("rep insw" : "+D"(to), "+c"(words) : "d"(kDiskData) : "memory");
}

long read(void* to, long wanted) {
    long done = 0;
    while (done < wanted && disk_position < disk_end) {
        const long offset = disk_position % kSectorBytes;
        if (offset == 0) read_sector(disk_position / kSectorBytes);
        long bytes = kSectorBytes - offset;
        if (bytes > wanted - done) bytes = wanted - done;
        if (bytes > disk_end - disk_position) bytes = disk_end - disk_position;
        copy(static_cast<char*>(to) + done, sector + offset, bytes);
        done += bytes;
        disk_position += bytes;
    }
    return done;
}

[[noreturn]] void power_off(uint8_t exit_code) {
    put(kConsole, "exit code ");
    for (int unit = 100; unit > 0; unit /= 10) put(kConsole, '0' + exit_code / unit % 10);
    put(kConsole, '\n');
    for (;;) put(kPower, "Shutdown");
}

}  // namespace

extern "C" long system_call(long first, long second, long third, long number) {
    switch (number) {
        case SYS_openat: return 3;
        case SYS_read: return read(reinterpret_cast<void*>(second), third);
        case SYS_write:
            for (long i = 0; i < third; ++i) put(kConsole, reinterpret_cast<char*>(second)[i]);
            return third;
        case SYS_brk:  // never down, because new memory must be zero
            return first > heap_end && first <= kMemoryEnd ? heap_end = first : heap_end;
        case SYS_arch_prctl:
            if (first != ARCH_SET_FS) return -EINVAL;
            asm volatile("wrmsr" : : "c"(0xC0000100), "a"(second), "d"(0));
            return 0;
        case SYS_close:
        case SYS_mprotect:
        case SYS_futex: return 0;
        case SYS_exit_group: power_off(first);
        default: return -ENOSYS;
    }
}

extern "C" void boot() {
    disk_end = sizeof header;
    read(&header, sizeof header);
    disk_end += header.program_bytes + header.file_bytes;
    heap_end = kHeap;
    char* image = reinterpret_cast<char*>(kImage);
    read(image, header.program_bytes);
    const auto& elf = *reinterpret_cast<Elf64_Ehdr*>(image);
    const auto* segments = reinterpret_cast<Elf64_Phdr*>(image + elf.e_phoff);
    for (const auto* one = segments; one != segments + elf.e_phnum; ++one)
        if (one->p_type == PT_LOAD) copy(reinterpret_cast<void*>(one->p_vaddr), image + one->p_offset, one->p_filesz);

    // What Linux leaves on the stack: the count of arguments, the arguments, no environment, and a few facts.
    long *stack = reinterpret_cast<long*>(kStack - 1024), *top = stack + 1;
    for (const char* argument = header.arguments; *argument; ++stack[0])
        for (*top++ = long(argument); *argument++;) continue;
    const long rest[] = {0, 0, AT_PHDR, long(segments), AT_PHNUM, elf.e_phnum, AT_PAGESZ, 4096, AT_RANDOM, kImage, 0};
    copy(top, rest, sizeof rest);
    asm volatile("mov %0, %%rsp; jmp *%1" : : "r"(stack), "r"(elf.e_entry), "d"(0) : "memory");
}
