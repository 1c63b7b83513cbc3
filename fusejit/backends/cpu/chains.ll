; A chain: launches that run one after another with no Python between them, once for each block of rows.
; It is a kernel itself, so chains go to threads and nest. chains.py lays out its numbers.

; blocks, tasks, the links of a block, those of the last block, the totals to start, where the links' scratch begins
%Chain = type {i64, i64, ptr, ptr, ptr, i64}
; record (null ends a list), a count of nanoseconds or null, operands; the operands follow
%Link = type {ptr, ptr, i64}
; a buffer or -1 for scratch memory, then in bytes: offset, stride between blocks, stride between tasks
%Operand = type {i64, i64, i64, i64}
; buffer (-1 ends a list), bytes for each task, item size, the item
%Total = type {i64, i64, i64, i64}

define void @chain(ptr %buffers, ptr %numbers, i64 %phase, i64 %task, ptr %scratch, ptr %watch) nounwind {
entry:
  %chain = load %Chain, ptr %numbers
  %blocks = extractvalue %Chain %chain, 0
  %tasks = extractvalue %Chain %chain, 1
  %usual.links = extractvalue %Chain %chain, 2
  %last.links = extractvalue %Chain %chain, 3
  %totals = extractvalue %Chain %chain, 4
  %own.bytes = extractvalue %Chain %chain, 5
  %inner.scratch = getelementptr i8, ptr %scratch, i64 %own.bytes
  call void @start_totals(ptr %totals, ptr %buffers, i64 %task)
  %scaled = mul i64 %task, %blocks
  %scaled.end = add i64 %scaled, %blocks
  %first = udiv i64 %scaled, %tasks
  %end = udiv i64 %scaled.end, %tasks
  br label %block
block:
  %b = phi i64 [%first, %entry], [%b.next, %next]
  %b.next = add i64 %b, 1
  %is.last = icmp eq i64 %b.next, %blocks
  %links = select i1 %is.last, ptr %last.links, ptr %usual.links
  br label %link
link:
  %link.at = phi ptr [%links, %block], [%following, %run]
  %record = load ptr, ptr %link.at
  %is.end = icmp eq ptr %record, null
  br i1 %is.end, label %next, label %check
check:
  %stops = call i1 @poll(ptr %watch)
  br i1 %stops, label %done, label %run
run:
  %following = call ptr @run_link(ptr %link.at, ptr %buffers, i64 %b, i64 %task, ptr %scratch, ptr %inner.scratch, ptr %watch)
  br label %link
next:
  %more = icmp ult i64 %b.next, %end
  br i1 %more, label %block, label %done
done:
  ret void
}

; Gives the link after it.
define internal ptr @run_link(ptr %link.at, ptr %buffers, i64 %block, i64 %task, ptr %scratch, ptr %inner.scratch, ptr %watch) nounwind noinline {
entry:
  %link = load %Link, ptr %link.at
  %record = extractvalue %Link %link, 0
  %clock = extractvalue %Link %link, 1
  %count = extractvalue %Link %link, 2
  %operands = getelementptr %Link, ptr %link.at, i64 1
  %slots = add i64 %count, 1
  %pointers = alloca ptr, i64 %slots
  br label %operand
operand:
  %k = phi i64 [0, %entry], [%k.next, %place]
  %operand.at = getelementptr %Operand, ptr %operands, i64 %k
  %fields = load %Operand, ptr %operand.at
  %buffer = extractvalue %Operand %fields, 0
  %is.scratch = icmp slt i64 %buffer, 0
  br i1 %is.scratch, label %place, label %look
look:
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %buffer
  %given = load ptr, ptr %buffer.at
  br label %place
place:
  %base = phi ptr [%scratch, %operand], [%given, %look]
  %offset = extractvalue %Operand %fields, 1
  %block.stride = extractvalue %Operand %fields, 2
  %task.stride = extractvalue %Operand %fields, 3
  %by.block = mul i64 %block, %block.stride
  %by.task = mul i64 %task, %task.stride
  %moved = add i64 %by.block, %by.task
  %bytes = add i64 %offset, %moved
  %pointer = getelementptr i8, ptr %base, i64 %bytes
  %pointer.at = getelementptr ptr, ptr %pointers, i64 %k
  store ptr %pointer, ptr %pointer.at
  %k.next = add i64 %k, 1
  %more = icmp ult i64 %k.next, %count
  br i1 %more, label %operand, label %decide
decide:
  %following = getelementptr %Operand, ptr %operands, i64 %count
  %is.timed = icmp ne ptr %clock, null
  br i1 %is.timed, label %timed, label %untimed
untimed:
  call void @run_phases(ptr %record, ptr %pointers, ptr %inner.scratch, ptr %watch)
  ret ptr %following
timed:
  %before = call i64 @now()
  call void @run_phases(ptr %record, ptr %pointers, ptr %inner.scratch, ptr %watch)
  %after = call i64 @now()
  %taken = sub i64 %after, %before
  %earlier = atomicrmw add ptr %clock, i64 %taken monotonic
  ret ptr %following
}

define internal void @start_totals(ptr %totals, ptr %buffers, i64 %task) nounwind {
entry:
  br label %total
total:
  %total.at = phi ptr [%totals, %entry], [%following, %double]
  %buffer = load i64, ptr %total.at
  %is.end = icmp slt i64 %buffer, 0
  br i1 %is.end, label %done, label %seed
seed:
  %fields = load %Total, ptr %total.at
  %bytes = extractvalue %Total %fields, 1
  %size = extractvalue %Total %fields, 2
  %item = getelementptr %Total, ptr %total.at, i64 0, i32 3
  %following = getelementptr %Total, ptr %total.at, i64 1
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %buffer
  %base = load ptr, ptr %buffer.at
  %offset = mul i64 %task, %bytes
  %start = getelementptr i8, ptr %base, i64 %offset
  call void @llvm.memcpy.p0.p0.i64(ptr %start, ptr %item, i64 %size, i1 0)
  br label %double
double:                              ; copies what is filled, up to a page, onto what follows it
  %filled = phi i64 [%size, %seed], [%more.filled, %double]
  %left = sub i64 %bytes, %filled
  %run = call i64 @llvm.umin.i64(i64 %filled, i64 4096)
  %length = call i64 @llvm.umin.i64(i64 %run, i64 %left)
  %target = getelementptr i8, ptr %start, i64 %filled
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %start, i64 %length, i1 0)
  %more.filled = add i64 %filled, %length
  %more = icmp ult i64 %more.filled, %bytes
  br i1 %more, label %double, label %total
done:
  ret void
}
