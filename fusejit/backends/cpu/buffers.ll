; A NumPy allocator whose blocks start on a cache line, and which keeps the latest freed ones: fresh pages
; cost as much as a light kernel. NumPy frees a block only when no array or view uses it.
; The two words before a block hold what NumPy's allocator returned, and the block's size.
; A huge block is only lent: the system takes its pages back if it needs them, so it counts for less.

declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare void @Py_DecRef(ptr)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

; Set by native.py.
@set_handler = global ptr null       ; PyDataMem_SetHandler
@pool_handler = global ptr null      ; the capsule that holds the pool_ functions
@numpy_malloc = global ptr null      ; NumPy's own allocator, which asks for huge pages
@numpy_free = global ptr null
@numpy_context = global ptr null
@spare_limit = global i64 0
@huge_size = global i64 -1
@huge_discount = global i64 1

; There may be no GIL. A thread that finds the list in use does without it, so none ever waits, even after a fork.
@spare_in_use = internal global i64 0
@spare = internal global [32 x ptr] zeroinitializer    ; oldest first
@spare_count = internal global i64 0
@spare_bytes = global i64 0
@stagger = internal global i64 0

; allocate(shape, dtype), as a METH_FASTCALL function whose self is numpy.empty.
define ptr @allocate(ptr %empty, ptr %arguments, i64 %count) nounwind {
entry:
  %set = load ptr, ptr @set_handler
  %ours = load ptr, ptr @pool_handler
  %usual = call ptr %set(ptr %ours)
  %failed = icmp eq ptr %usual, null
  br i1 %failed, label %fail, label %make
make:
  %array = call ptr @PyObject_Vectorcall(ptr %empty, ptr %arguments, i64 %count, ptr null)
  %restored = call ptr %set(ptr %usual)
  call void @Py_DecRef(ptr %restored)
  call void @Py_DecRef(ptr %usual)
  ret ptr %array
fail:
  ret ptr null
}

define internal i1 @claim_list() nounwind {
  %was.in.use = atomicrmw xchg ptr @spare_in_use, i64 1 acquire
  %is.ours = icmp eq i64 %was.in.use, 0
  ret i1 %is.ours
}

define internal void @leave_list() nounwind {
  store atomic i64 0, ptr @spare_in_use release, align 8
  ret void
}

define internal i64 @size_of(ptr %block) nounwind {
  %size.at = getelementptr i64, ptr %block, i64 -1
  %size = load i64, ptr %size.at
  ret i64 %size
}

define internal i64 @weight_of(ptr %block) nounwind {
  %size = call i64 @size_of(ptr %block)
  %huge = load i64, ptr @huge_size
  %is.huge = icmp ugt i64 %size, %huge
  %discount = load i64, ptr @huge_discount
  %discounted = udiv i64 %size, %discount
  %weight = select i1 %is.huge, i64 %discounted, i64 %size
  ret i64 %weight
}

; False if a huge block cannot be lent. Its ends, within the largest page size, stay ours.
define internal i1 @lend_if_huge(ptr %block) nounwind {
entry:
  %size = call i64 @size_of(ptr %block)
  %huge = load i64, ptr @huge_size
  %is.huge = icmp ugt i64 %size, %huge
  br i1 %is.huge, label %lend, label %small
lend:
  %address = ptrtoint ptr %block to i64
  %past.start = add i64 %address, 2097151
  %first = and i64 %past.start, -2097152
  %end = add i64 %address, %size
  %last = and i64 %end, -2097152
  %length = sub i64 %last, %first
  %start = inttoptr i64 %first to ptr
  %is.lent = call i1 @lend_pages(ptr %start, i64 %length)
  ret i1 %is.lent
small:
  ret i1 true
}

define internal ptr @take_spare(i64 %k) nounwind {
  %slot = getelementptr ptr, ptr @spare, i64 %k
  %block = load ptr, ptr %slot
  %count = load i64, ptr @spare_count
  %fewer = sub i64 %count, 1
  store i64 %fewer, ptr @spare_count
  %after = getelementptr ptr, ptr %slot, i64 1
  %moved = sub i64 %fewer, %k
  %moved.bytes = mul i64 %moved, 8
  call void @llvm.memmove.p0.p0.i64(ptr %slot, ptr %after, i64 %moved.bytes, i1 0)
  %weight = call i64 @weight_of(ptr %block)
  %bytes = load i64, ptr @spare_bytes
  %less = sub i64 %bytes, %weight
  store i64 %less, ptr @spare_bytes
  ret ptr %block
}

define internal void @give_back(ptr %block) nounwind {
  %origin.at = getelementptr ptr, ptr %block, i64 -2
  %origin = load ptr, ptr %origin.at
  %size = call i64 @size_of(ptr %block)
  %padded = add i64 %size, 4224
  %free = load ptr, ptr @numpy_free
  %context = load ptr, ptr @numpy_context
  call void %free(ptr %context, ptr %origin, i64 %padded)
  ret void
}

define ptr @pool_malloc(ptr %unused, i64 %size) nounwind {
entry:
  %is.ours = call i1 @claim_list()
  br i1 %is.ours, label %claimed, label %fresh
claimed:
  %count = load i64, ptr @spare_count
  br label %search
search:
  %left = phi i64 [%count, %claimed], [%k, %compare]
  %none.left = icmp eq i64 %left, 0
  br i1 %none.left, label %missing, label %compare
compare:
  %k = sub i64 %left, 1
  %slot = getelementptr ptr, ptr @spare, i64 %k
  %candidate = load ptr, ptr %slot
  %its.size = call i64 @size_of(ptr %candidate)
  %fits = icmp eq i64 %its.size, %size
  br i1 %fits, label %reuse, label %search
reuse:
  %reused = call ptr @take_spare(i64 %k)
  call void @leave_list()
  ret ptr %reused
missing:
  call void @leave_list()
  br label %fresh
fresh:
  %malloc = load ptr, ptr @numpy_malloc
  %context = load ptr, ptr @numpy_context
  %padded = add i64 %size, 4224
  %origin = call ptr %malloc(ptr %context, i64 %padded)
  %failed = icmp eq ptr %origin, null
  br i1 %failed, label %fail, label %place
place:                               ; blocks start at different places in a page, so that streams do not share cache sets
  %stagger = atomicrmw add ptr @stagger, i64 1344 monotonic
  %shift = and i64 %stagger, 4032
  %address = ptrtoint ptr %origin to i64
  %past.header = add i64 %address, 79
  %aligned = and i64 %past.header, -64
  %shifted = add i64 %aligned, %shift
  %block = inttoptr i64 %shifted to ptr
  %origin.at = getelementptr ptr, ptr %block, i64 -2
  %size.at = getelementptr i64, ptr %block, i64 -1
  store ptr %origin, ptr %origin.at
  store i64 %size, ptr %size.at
  ret ptr %block
fail:
  ret ptr null
}

define void @pool_free(ptr %unused, ptr %block, i64 %claimed) nounwind {
entry:
  %is.null = icmp eq ptr %block, null
  br i1 %is.null, label %done, label %measure
measure:
  %weight = call i64 @weight_of(ptr %block)
  %limit = load i64, ptr @spare_limit
  %never.fits = icmp ugt i64 %weight, %limit
  br i1 %never.fits, label %release, label %lend
lend:
  %is.kept = call i1 @lend_if_huge(ptr %block)
  br i1 %is.kept, label %claim, label %release
claim:
  %is.ours = call i1 @claim_list()
  br i1 %is.ours, label %room, label %release
release:
  call void @give_back(ptr %block)
  ret void
room:
  %count = load i64, ptr @spare_count
  %bytes = load i64, ptr @spare_bytes
  %more = add i64 %bytes, %weight
  %too.many = icmp eq i64 %count, 32
  %too.large = icmp ugt i64 %more, %limit
  %is.full = or i1 %too.many, %too.large
  br i1 %is.full, label %evict, label %keep
evict:
  %oldest = call ptr @take_spare(i64 0)
  call void @give_back(ptr %oldest)
  br label %room
keep:
  %slot = getelementptr ptr, ptr @spare, i64 %count
  store ptr %block, ptr %slot
  %grown = add i64 %count, 1
  store i64 %grown, ptr @spare_count
  store i64 %more, ptr @spare_bytes
  call void @leave_list()
  br label %done
done:
  ret void
}

define ptr @pool_calloc(ptr %unused, i64 %count, i64 %itemsize) nounwind {
entry:
  %size = mul i64 %count, %itemsize
  %block = call ptr @pool_malloc(ptr null, i64 %size)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %done, label %clear
clear:
  call void @llvm.memset.p0.i64(ptr %block, i8 0, i64 %size, i1 0)
  br label %done
done:
  ret ptr %block
}

define ptr @pool_realloc(ptr %unused, ptr %old, i64 %size) nounwind {
entry:
  %block = call ptr @pool_malloc(ptr null, i64 %size)
  %failed = icmp eq ptr %block, null
  %is.first = icmp eq ptr %old, null
  %nothing.to.move = or i1 %failed, %is.first
  br i1 %nothing.to.move, label %done, label %move
move:
  %old.size = call i64 @size_of(ptr %old)
  %kept = call i64 @llvm.umin.i64(i64 %old.size, i64 %size)
  call void @llvm.memcpy.p0.p0.i64(ptr %block, ptr %old, i64 %kept, i1 0)
  call void @pool_free(ptr null, ptr %old, i64 0)
  br label %done
done:
  ret ptr %block
}
